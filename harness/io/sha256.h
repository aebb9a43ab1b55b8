#pragma once

#include "harness/io/tensor_map.h"

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace twinstep {

class Sha256 {
 public:
  Sha256();
  Sha256& add(std::string_view bytes);
  /// The digest in hexadecimal. Ends the hash.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

/// The hash of each tensor's name, a zero byte and its values, in the order of the names.
std::string sha256_of(const TensorMap& tensors);

}  // namespace twinstep
