#include "harness/input/data/dataset.h"

#include "harness/input/data/lengths.h"
#include "harness/testing/fixtures.h"

#include <numeric>

namespace twinstep {
namespace {

using namespace testing;
using ::testing::Pair;

class DataFiles : public ::testing::Test {
 protected:
  std::vector<Document> documents(const std::string& text) {
    spec.path = scratch.write("d.jsonl", text);
    const auto dataset = open_data_file(spec, 300);
    report = dataset->report();
    std::vector<Document> all(dataset->size());
    for (int64_t i = dataset->size() - 1; i >= 0; --i) all[i] = dataset->document(i);
    return all;
  }
  Lengths lengths(const std::string& text) {
    spec.path = scratch.write("d.csv", text);
    return read_lengths(spec);
  }

  Scratch scratch;
  DataSpec spec;
  DataReport report;
};

TEST_F(DataFiles, EachKindOfRecordBecomesADocument) {
  EXPECT_THAT(documents("\xEF\xBB\xBF"
                        R"({"input_ids": [1, 2], "extra": {}})"
                        "\r\n\r\n"
                        R"({"input_ids": [3, 4], "labels": [-100, 9]})"
                        "\n"
                        R"({"text": "é"})"
                        "\n"
                        R"({"prompt": "a", "completion": "b", "text": null})"),
              ElementsAre(Document{{1, 2}, {1, 2}}, Document{{3, 4}, {-100, 9}},
                          Document{{0xC3, 0xA9, 256}, {0xC3, 0xA9, 256}},
                          Document{{'a', 'b', 256}, {-100, 'b', 256}}));
}

TEST_F(DataFiles, OverlongRecordsAreSplitTruncatedOrRefusedAndAlwaysCounted) {
  const std::string text = R"({"input_ids": [1, 2, 3, 4, 5]})";
  spec.max_length = 2;
  EXPECT_THAT(documents(text),
              ElementsAre(Document{{1, 2}, {1, 2}}, Document{{3, 4}, {3, 4}}, Document{{5}, {5}}));
  EXPECT_EQ(overlong_notice(spec, report),
            "1 of 1 records are overlong (above 2 tokens) and were split; 0 tokens dropped, 2 "
            "targets lost");
  spec.overlong = Overlong::truncate;
  EXPECT_THAT(documents(text), ElementsAre(Document{{1, 2}, {1, 2}}));
  EXPECT_EQ(report.dropped_tokens, 3);
  EXPECT_EQ(report.dropped_targets, 3);
  spec.overlong = Overlong::error;
  EXPECT_THAT(input_error([&] { documents(text); }),
              HasSubstr("d.jsonl:1: the record has 5 tokens"));
}

TEST_F(DataFiles, TheLimitStopsTheReading) {
  spec.limit = 1;
  EXPECT_EQ(documents("{\"text\": \"\"}\nnot JSON").size(), 1);
}

TEST_F(DataFiles, ABadLineIsNamedWithItsCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"text": "a")", "not valid JSON"},
      {"{\"text\": \"\xFF\"}", "not valid JSON"},
      {"3", "a record must be one JSON object"},
      {R"([{"text": "a"}])", "a record must be one JSON object"},
      {R"({"question": "a", "answer": null})", "this one has question, answer (null)"},
      {R"({"text": 3})", "text is 3; it must be a string"},
      {R"({"input_ids": []})", "input_ids is empty"},
      {R"({"input_ids": [1, 300]})",
       "input_ids[1] is 300; it must be a whole number from 0 to 299"},
      {R"({"input_ids": [1.5]})", "input_ids[0] is 1.5"},
      {R"({"input_ids": [1], "labels": [-1]})", "labels[0] is -1"},
      {R"({"input_ids": [1, 2], "labels": [2]})", "1 labels for 2 input_ids"},
      {R"({"input_ids": [1, 0], "attention_mask": [1, 0]})", "store the record unpadded"}};
  for (const auto& [line, cause] : cases) {
    EXPECT_THAT(input_error([&] { documents("{\"text\": \"\"}\n\n" + line); }),
                AllOf(HasSubstr("d.jsonl:3: "), HasSubstr(cause)));
  }
  EXPECT_THAT(input_error([&] { documents("\n"); }), HasSubstr("holds no record"));
  EXPECT_THAT(input_error([&] { documents("\xFF\xFE{"); }), HasSubstr("UTF-16"));
}

TEST_F(DataFiles, LengthCountsAreReadAsSpreadsheetsSaveThem) {
  for (const char* text :
       {"length,count\n3,2\n5,1\n0,0", "\xEF\xBB\xBF\"Count\";\"Length\"\r\n2;3\r\n;\r\n1;5\r\n",
        "\tlength\tcount\n0\t3\t1.0\n1\t5.000e+00\t1\n2\t3\t1\n"}) {
    EXPECT_THAT(lengths(text).counts, ElementsAre(Pair(3, 2), Pair(5, 1))) << text;
  }
  spec.max_length = 4;
  EXPECT_THAT(lengths("length,count\n9,3").counts, ElementsAre(Pair(1, 3), Pair(4, 6)));
  for (const char* row : {"3,-1", "3,1.5", "3", "3,1,000", "3,1.000", "0,1", "9000,9e15"}) {
    EXPECT_THAT(input_error([&] { lengths(std::string("length,count\n") + row); }),
                HasSubstr("d.csv:2: "));
  }
}

TEST(SeededData, RepeatsWithItsSeedAndHasALongTail) {
  const auto dataset = seeded_dataset({.max_length = 500}, 300, 1);
  EXPECT_EQ(dataset->document(7), seeded_dataset({.max_length = 500}, 300, 1)->document(7));
  EXPECT_NE(dataset->document(7), seeded_dataset({.max_length = 500}, 300, 2)->document(7));
  std::vector<int64_t> lengths(dataset->size());
  for (int64_t i = 0; i < dataset->size(); ++i) lengths[i] = dataset->document(i).length();
  std::ranges::sort(lengths);
  EXPECT_EQ(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}), dataset->report().tokens);
  EXPECT_LT(lengths[lengths.size() / 2], 50);
  EXPECT_EQ(lengths.back(), 500);
  EXPECT_EQ(seeded_dataset({.min_length = 90, .max_length = 90}, 300, 1)->report().tokens,
            1024 * 90);
}

}  // namespace
}  // namespace twinstep
