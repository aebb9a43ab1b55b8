#pragma once

// The safetensors format: an 8-byte little-endian header length, a JSON header, raw tensors.

#include "harness/io/files.h"
#include "harness/io/tensor_map.h"

#include <string_view>

namespace twinstep {

/// A file whose header has been checked. Tensors are read on demand. Throws InputError.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(Path path);

  const Path& path() const { return path_; }
  bool contains(const std::string& name) const { return entries_.contains(name); }
  at::Tensor read(const std::string& name) const;
  TensorMap read_all() const;
  std::map<std::string, std::vector<int64_t>> shapes() const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t begin = 0;  // in the file
    uint64_t bytes = 0;
  };

  Path path_;
  std::map<std::string, Entry> entries_;
};

void write_safetensors(const Path& path, const TensorMap& tensors);

/// The memory of a contiguous host tensor.
std::string_view bytes_of(const at::Tensor& tensor);

}  // namespace twinstep
