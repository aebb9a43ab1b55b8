#include "harness/io/safetensors.h"

#include "harness/io/errors.h"
#include "harness/io/json.h"
#include "harness/io/paging.h"

#include <algorithm>
#include <bit>

namespace twinstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

using DtypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<DtypeName, 4> kDtypes{
    {{"F64", at::kDouble}, {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}}};

[[noreturn]] void damaged(const Path& path, const std::string& reason) {
  throw InputError("{}: not a whole safetensors file ({}); write or copy it again", path.string(),
                   reason);
}

bool is_list_of_counts(const Json& json) {
  return json.is_array() && std::ranges::all_of(json, [](const Json& count) {
           return count.is_number_unsigned() && count.get<uint64_t>() <= INT64_MAX;
         });
}

}  // namespace

SafetensorsFile::SafetensorsFile(Path path) : path_(std::move(path)) {
  std::ifstream file = open_input(path_);
  const uint64_t file_bytes = std::filesystem::file_size(path_);
  uint64_t header_bytes = 0;
  if (!file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes) ||
      header_bytes > std::min(kMaxHeaderBytes, file_bytes - sizeof header_bytes)) {
    damaged(path_, "its header is cut off");
  }
  std::string text(header_bytes, '\0');
  file.read(text.data(), static_cast<std::streamsize>(header_bytes));
  const Json header = parse_json(text, path_.string() + ": header");
  if (!header.is_object()) damaged(path_, "its header is not a JSON object");

  const uint64_t data_begin = sizeof header_bytes + header_bytes;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto field = [&entry](const char* key) {
      return entry.is_object() ? entry.value(key, Json()) : Json();
    };
    const Json offsets = field("data_offsets");
    if (!field("dtype").is_string() || !is_list_of_counts(field("shape")) ||
        !is_list_of_counts(offsets) || offsets.size() != 2) {
      damaged(path_, fmt::format("{} lacks a dtype, a shape or its offsets", name));
    }
    const auto begin = offsets[0].get<uint64_t>();
    const auto end = offsets[1].get<uint64_t>();
    if (begin > end || end > file_bytes - data_begin) {
      damaged(path_, fmt::format("{} lies past the end of the file", name));
    }
    entries_[name] = {field("dtype"), field("shape"), data_begin + begin, end - begin};
  }
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  const auto* dtype = std::ranges::find(kDtypes, entry.dtype, &DtypeName::first);
  if (dtype == kDtypes.end()) {
    throw InputError("{}: {} has dtype {}; store it as F32, BF16, F16 or F64", path_.string(), name,
                     entry.dtype);
  }
  uint64_t bytes = c10::elementSize(dtype->second);
  int64_t extent = 1;  // bounds the strides, also of a tensor without elements
  for (const int64_t size : entry.shape) {
    if (__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent) ||
        __builtin_mul_overflow(bytes, size, &bytes)) {
      damaged(path_, fmt::format("the shape of {} is too large", name));
    }
  }
  if (bytes != entry.bytes) damaged(path_, fmt::format("{} does not fill its shape", name));

  at::Tensor tensor = map_if_large(path_, entry.begin, entry.shape, dtype->second);
  if (tensor.defined()) return tensor;
  tensor = lasting_empty(entry.shape, dtype->second);
  std::ifstream file = open_input(path_);
  file.seekg(static_cast<std::streamoff>(entry.begin));
  if (!file.read(static_cast<char*>(tensor.data_ptr()), static_cast<std::streamsize>(bytes))) {
    damaged(path_, fmt::format("{} cannot be read", name));
  }
  return tensor;
}

TensorMap SafetensorsFile::read_all() const {
  TensorMap tensors;
  for (const auto& [name, entry] : entries_) tensors[name] = read(name);
  return tensors;
}

std::map<std::string, std::vector<int64_t>> SafetensorsFile::shapes() const {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, entry] : entries_) shapes[name] = entry.shape;
  return shapes;
}

void write_safetensors(const Path& path, const TensorMap& tensors) {
  Json header{{"__metadata__", {{"format", "pt"}}}};  // transformers looks for this
  std::vector<at::Tensor> contiguous;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &DtypeName::second);
    TORCH_CHECK(dtype != kDtypes.end(), "write_safetensors: ", name, " is not floating point");
    header[name] = {{"dtype", dtype->first},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
    contiguous.push_back(tensor.contiguous());
  }
  std::string text = to_text(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');  // so that the tensors start aligned
  const uint64_t header_bytes = text.size();

  std::vector<std::string_view> parts{
      {reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes}, text};
  for (const at::Tensor& tensor : contiguous) parts.push_back(bytes_of(tensor));
  write_atomically(path, parts);
}

std::string_view bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "bytes_of: not a contiguous host tensor");
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace twinstep
