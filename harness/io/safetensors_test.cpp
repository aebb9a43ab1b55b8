#include "harness/io/safetensors.h"

#include "harness/io/sha256.h"
#include "harness/testing/fixtures.h"

#include <ATen/ops/arange.h>

namespace twinstep {
namespace {

using namespace testing;

std::string file_with(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header +
         std::string(data_bytes, '\0');
}

TEST(Safetensors, ReadsBackEveryDtypeAndLayout) {
  const at::Tensor values = at::arange(6, at::kFloat).view({2, 3});
  const TensorMap written{{"f32", values.t()},
                          {"f64", values.to(at::kDouble)},
                          {"bf16", values.to(at::kBFloat16)},
                          {"f16", values.to(at::kHalf)},
                          {"scalar", values[1][1]},
                          {"empty", values.narrow(0, 0, 0)}};
  const Scratch scratch;
  write_safetensors(scratch.path() / "a", written);
  const TensorMap read = SafetensorsFile(scratch.path() / "a").read_all();
  ASSERT_EQ(read.size(), written.size());
  for (const auto& [name, tensor] : written) {
    EXPECT_TRUE(read.at(name).dtype() == tensor.dtype() && read.at(name).equal(tensor)) << name;
  }
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  const auto entry = [](const std::string& dtype, const std::string& shape,
                        const std::string& offsets) {
    return file_with(fmt::format(R"({{"x":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype,
                                 shape, offsets),
                     8);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "header is cut off"},
      {std::string(16, '\xff'), "header is cut off"},
      {file_with("{", 0), "not valid JSON"},
      {file_with("[]", 0), "not a JSON object"},
      {file_with(std::string(100'000, '['), 0), "nested deeper"},
      {file_with(R"({"x":3})", 0), "x lacks"},
      {entry("F32", "[-2]", "[0,8]"), "x lacks"},
      {entry("F32", "[3]", "[0,12]"), "past the end"},
      {entry("F32", "[2]", "[8,0]"), "past the end"},
      {entry("F32", "[3]", "[0,8]"), "does not fill"},
      {entry("F32", "[4611686018427387904,4]", "[0,0]"), "too large"},
      {entry("F32", "[0,4611686018427387904,4]", "[0,0]"), "too large"},
      {entry("I64", "[1]", "[0,8]"), "has dtype I64"}};
  const Scratch scratch;
  for (const auto& [contents, problem] : cases) {
    const Path file = scratch.write("bad.safetensors", contents);
    EXPECT_THAT(input_error([&] { SafetensorsFile(file).read_all(); }),
                AllOf(HasSubstr(file.string()), HasSubstr(problem)));
  }
}

TEST(Sha256, GivesTheStandardsExample) {
  EXPECT_EQ(Sha256().add("a").add("bc").finish(),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(WriteAtomically, ReportsAFullDisk) {
  EXPECT_THROW(write_atomically("/dev/full", {"result"}), RunError);
}

}  // namespace
}  // namespace twinstep
