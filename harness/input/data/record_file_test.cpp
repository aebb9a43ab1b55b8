#include "harness/input/data/record_file.h"

#include "harness/testing/fixtures.h"

#include <zlib.h>

namespace twinstep {
namespace {

using namespace testing;

class SavedFiles : public ::testing::Test {
 protected:
  Json records(const std::string& bytes) const {
    RecordFile file(scratch.write("data", bytes));
    Json all = Json::array();
    for (Json record; file.read(record);) all.push_back(record);
    return all;
  }
  std::string error(const std::string& bytes) const {
    return input_error([&] { records(bytes); });
  }
  std::string gzipped(const std::string& text) const {
    const Path path = scratch.path() / "packed";
    gzFile file = gzopen(path.c_str(), "wb1");
    gzwrite(file, text.data(), text.size());
    gzclose(file);
    std::ifstream bytes(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(bytes), {}};
  }

  Scratch scratch;
};

TEST_F(SavedFiles, EveryWayOfSavingGivesTheSameRecords) {
  const Json clean{{{"q", "a,\"b\"}\n\\"}, {"a", "中;\t"}}, {{"q", ""}, {"a", "007"}}};
  const std::string lines = to_text(clean[0]) + "\n" + to_text(clean[1]);
  const std::vector<std::string> forms{
      lines,
      "\xEF\xBB\xBF\r\n" + to_text(clean[0]) + "\r\n \r\n" + to_text(clean[1]) + "\r\n",
      to_text(clean),
      to_text(clean, 2) + "\n",
      to_text(clean[0], 2) + "\n" + to_text(clean[1], 2),
      "q,a\n\"a,\"\"b\"\"}\n\\\",中;\t\n,007",
      "\xEF\xBB\xBFq;a\r\n\"a,\"\"b\"\"}\r\n\\\";\"中;\t\"\r\n;\r\n;007\r\n",
      "\tq\ta\n0\t\"a,\"\"b\"\"}\n\\\"\t\"中;\t\"\n1\t\t007\n"};
  for (const std::string& form : forms) {
    EXPECT_EQ(records(form), clean) << form;
    EXPECT_EQ(records(gzipped(form)), clean) << form;
  }
}

TEST_F(SavedFiles, ATablesCellsMayHoldLists) {
  EXPECT_EQ(records("input_ids,labels,text\n\"[1, 2]\",,[1]"),
            Json::parse(R"([{"input_ids": [1, 2], "labels": null, "text": "[1]"}])"));
}

TEST_F(SavedFiles, WhatIsAmbiguousOrCutOffIsNamed) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"q,a\n1,2\n1,2,3", "data:3: the row has 3 cells, and the header 2"},
      {"q,a\n\"1,2\n3,4", "data:2: a quote is never closed"},
      {"q,a\n\"1\" 2,3", "data:2: text follows a closing quote"},
      {"q,q\n1,2", "two columns are called q"},
      {"q,a\n\xE9,2", "data:2: this is not UTF-8"},
      {"[{},\n{}", "data:2: not valid JSON (the array is cut off)"},
      {"# note\n{\"q\": \"a\", \"a\": 1}", "a comment or a code fence"},
      {"[{} {}]", "a comma is missing"},
      {"[{}] {}", "there is more after the array"},
      {"[1]", "a record must be one JSON object"},
      {gzipped("{}\n{}\n").substr(0, 15), "the gzip file is damaged or cut off"}};
  for (const auto& [bytes, cause] : cases) EXPECT_THAT(error(bytes), HasSubstr(cause));
}

TEST_F(SavedFiles, LengthAndNestingHaveLimits) {
  const std::string endless(kMaxRecordBytes + 1, 'a');
  EXPECT_THAT(error(gzipped(R"({"text": ")" + endless)), HasSubstr("longer than 64 MiB"));
  EXPECT_THAT(error(R"({"a": )" + std::string(100'000, '[')), HasSubstr("deeper than 64 levels"));
}

}  // namespace
}  // namespace twinstep
