#include "harness/io/safetensors.h"
#include "harness/testing/fuzz.h"

void twinstep::fuzz(std::string_view bytes) {
  SafetensorsFile(fuzz_file("model.safetensors", bytes)).read_all();
}
