#include "harness/input/data/record_file.h"

#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

// Each format has its tests in harness/python/tests/data_files_test.py.
class SavedFiles : public ::testing::Test {
 protected:
  static Json records_at(const Path& path) {
    RecordFile file({.path = path}, {"q", "a"});
    Json all = Json::array();
    while (const auto record = file.read()) all.push_back(record->fields);
    return all;
  }
  Json records(const std::string& bytes) const { return records_at(scratch.write("data", bytes)); }
  std::string error(const std::string& bytes) const {
    return input_error([&] { records(bytes); });
  }
  // Of each record, its field q.
  std::string order(const std::string& name) const {
    std::string all;
    for (const Json& record : records_at(scratch.path() / name)) all += record.value("q", "?");
    return all;
  }
  // The count of records in a folder of these files, which have one each.
  static size_t read_together(const std::vector<std::string>& names) {
    const Scratch folder;
    for (const std::string& name : names) folder.write("dev/" + name, R"({"q": "a"})");
    return records_at(folder.path() / "dev").size();
  }

  Scratch scratch;
};

TEST_F(SavedFiles, LinesAndWhatPythonUnpacksGiveTheSameRecords) {
  const Json clean{{{"q", "a,\"b\"}\n\\"}, {"a", "中;\t"}}, {{"q", ""}, {"a", "007"}}};
  const std::vector<std::string> forms{
      to_text(clean[0]) + "\n" + to_text(clean[1]),
      "\xEF\xBB\xBF\r\n" + to_text(clean[0]) + "\r\n \r\n" + to_text(clean[1]) + "\r\n",
      to_text(clean[0]) + "\r" + to_text(clean[1]), to_text(clean, 2) + "\n",
      "q,a\n\"a,\"\"b\"\"}\n\\\",中;\t\n,007"};
  for (const std::string& form : forms) EXPECT_EQ(records(form), clean) << form;
  EXPECT_THAT(error("q,a\n1,2\n1,2,3"), HasSubstr("data:3: the row has 3 cells, and the header 2"));
}

TEST_F(SavedFiles, OnlyKnownFieldsAreKeptAndNanIsMissing) {
  EXPECT_EQ(records(R"({"score": NaN, "Q": "NaN", "a": NaN, "more": {"q": [-Infinity]}})"),
            Json::parse(R"([{"Q": "NaN", "a": null}])"));
}

TEST_F(SavedFiles, LengthAndNestingHaveLimits) {
  EXPECT_THAT(error(R"({"q": ")" + std::string(kMaxRecordBytes, 'a')),
              HasSubstr("data:1: the record is longer than 64 MiB"));
  EXPECT_THAT(error(R"([{"q": ")" + std::string(kMaxRecordBytes, 'a') + R"("}])"),
              HasSubstr("data:1: the record is longer than 64 MiB"));
  for (const char* before : {"", "{}\n"}) {
    EXPECT_THAT(error(before + (R"({"a": )" + std::string(100'000, '['))),
                HasSubstr("deeper than 64 levels"));
  }
}

TEST_F(SavedFiles, ShardsOfAnyFormatComeInTheOrderOfTheirNumbers) {
  scratch.write("set/part-10.jsonl", R"({"q": "c"})");
  scratch.write("set/part-2.csv", "q\na\nb");
  scratch.write("set/part-3.jsonl", "");
  scratch.write("set/z/last", R"([{"q": "d"}])");
  for (const char* name : {"README.md", "_SUCCESS", ".cache/lock", "dataset_info.json"})
    scratch.write(std::string("set/") + name, "no,data\n1");
  EXPECT_EQ(order("set"), "abcd");
  EXPECT_EQ(order("set/part-*"), "abc");
  scratch.write("[1].jsonl", R"({"q": "e"})");
  EXPECT_EQ(order("[1].jsonl"), "e");
  EXPECT_THAT(input_error([&] { order("set/*.zst"); }), HasSubstr("no file matches"));
}

TEST_F(SavedFiles, HeldOutFilesAreRefusedBesideOthers) {
  for (const auto& [kept, held_out] : std::vector<std::pair<std::string, std::string>>{
           {"training/a.jsonl", "testing/a.jsonl"},
           {"data/train-00000-of-00001.jsonl", "data/Test-00000-of-00001.jsonl"},
           {"a.jsonl", "evaluation/a.jsonl"},
           {"a.jsonl", "held-out.jsonl"},
           {"a.jsonl", "HoldOut.jsonl"},
           {"trainset.jsonl", "testset.jsonl"},
           {"myTrainData.jsonl", "myValData.jsonl"},
           {"a (train).jsonl", "a (dev).jsonl"},
           {"train2017.jsonl", "val2017.jsonl"},
           {"train/a.jsonl", "tests/a.jsonl"},
           {"test-run/train.jsonl", "test-run/test.jsonl"},
           {"validation.jsonl", "test.jsonl"}}) {
    EXPECT_THAT(input_error([&] { read_together({kept, held_out}); }),
                AllOf(HasSubstr("different splits"), HasSubstr(kept), HasSubstr(held_out)));
  }
}

TEST_F(SavedFiles, InnocentNamesAreReadTogether) {
  EXPECT_EQ(read_together({"train.jsonl", "latest.jsonl", "contest/a.jsonl", "testimony.jsonl",
                           "medieval.jsonl", "devices.jsonl", "values.jsonl", "pretraining.jsonl"}),
            8);
  EXPECT_EQ(read_together({"unit_tests.jsonl", "web-development.jsonl", "a.jsonl"}), 3);
  EXPECT_EQ(read_together({"test-1.jsonl", "test-2.jsonl"}), 2);
  EXPECT_EQ(read_together({"a.1.jsonl", "a.2.jsonl", "web/a.jsonl", "books/a.json"}), 4);
  EXPECT_EQ(read_together({"json/train.jsonl", "csv/train.jsonl"}), 2);
}

TEST_F(SavedFiles, AGlobTakesSeveralSplitsOnlyByNamingThem) {
  scratch.write("set/train.jsonl", R"({"q": "a"})");
  scratch.write("set/val.jsonl", R"({"q": "b"})");
  EXPECT_THAT(input_error([&] { order("set/*.jsonl"); }), HasSubstr("different splits"));
  EXPECT_EQ(order("set/train*"), "a");
  EXPECT_EQ(order("set/{train,val}.jsonl"), "ab");
  EXPECT_EQ(order("set/{*,val*}"), "ab");
}

TEST_F(SavedFiles, AShardInTwoFormatsIsRefused) {
  for (const std::string twin : {"a.jsonl.gz", "a.jsonl.ZST", "a.xz", "a.json.bz2", "a.parquet",
                                 "a.csv", "parquet/a.parquet"}) {
    EXPECT_THAT(input_error([&] { read_together({"a.jsonl", "b.jsonl", twin}); }),
                AllOf(HasSubstr("read twice"), HasSubstr("a.jsonl "), HasSubstr(twin)));
  }
  scratch.write("set/a.jsonl", R"({"q": "a"})");
  scratch.write("set/a.jsonl.gz", "");
  EXPECT_THAT(input_error([&] { order("set/a*"); }), HasSubstr("read twice"));
  EXPECT_EQ(order("set/*.jsonl"), "a");
}

}  // namespace
}  // namespace twinstep
