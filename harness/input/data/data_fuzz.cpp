#include "harness/input/data/dataset.h"
#include "harness/testing/fuzz.h"

#include <c10/util/Exception.h>

// What is read again by its offset must be what the scan saw. The first line keeps the file from
// Python, whose readers have a fuzzer of their own.
void twinstep::fuzz(std::string_view bytes) {
  const std::string text = "{\"text\": \"\"}\n" + std::string(bytes);
  const DataSpec spec{.path = fuzz_file("data", text), .max_length = 8};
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
