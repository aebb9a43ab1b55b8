#include "harness/input/data/dataset.h"
#include "harness/input/data/lengths.h"
#include "harness/testing/fuzz.h"

#include <c10/util/Exception.h>

// What is read again by its offset must be what the scan saw.
void twinstep::fuzz(std::string_view bytes) {
  const DataSpec spec{.path = fuzz_file("data", bytes), .max_length = 8};
  read_lengths(spec);
  std::vector<Document> scanned;
  scan_data_file(spec, 300, [&](const Document& document) { scanned.push_back(document); });
  try {
    const auto dataset = open_data_file(spec, 300);
    for (int64_t i = 0; i < std::ssize(scanned); ++i)
      TORCH_CHECK(dataset->document(i) == scanned[i]);
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
}
