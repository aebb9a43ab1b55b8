#include "harness/input/data/dataset.h"

#include "harness/input/data/lengths.h"
#include "harness/input/data/text_record.h"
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

TEST_F(DataFiles, ARolloutsLogProbabilitiesFollowItsTargetsWhereItIsCut) {
  const std::string record =
      R"({"input_ids": [1, 2, 3, 4, 5, 6], "labels": [1, -100, 3, 4, 5, 6], "advantage": -0.5,)"
      R"( "old_log_probs": [-3, -4, -5, -6]})";
  EXPECT_EQ(documents(record)[0].advantage, 0) << "under cross-entropy they are other fields";
  spec.rollouts = true;
  spec.max_length = 3;
  EXPECT_THAT(documents(record), ElementsAre(Document{{1, 2, 3}, {1, -100, 3}, -0.5, {-3}},
                                             Document{{4, 5, 6}, {4, 5, 6}, -0.5, {-5, -6}}));
}

TEST_F(DataFiles, ABadRolloutIsRefusedByItsField) {
  spec.rollouts = true;
  for (const auto& [fields, message] : std::map<std::string, std::string>{
           {R"("advantages": 1)",
            "needs an advantage in each record, and this has input_ids, advantages"},
           {R"("advantage": [1, 2])", "must be one finite number"},
           {R"("advantage": 1, "old_per_token_logps": [-1, -1])", "looks like log-probabilities"},
           {R"("advantage": 1e99)", "must be one finite number"},
           {R"("advantage": 1, "old_log_probs": [-1, -1, -1])", "3 old_log_probs for 2 targets"},
           {R"("advantage": 1, "old_log_probs": [-1, 0.5])", "old_log_probs[1] is 0.5"}}) {
    const std::string record = R"({"input_ids": [1, 2, 3], )" + fields + "}";
    EXPECT_THAT(input_error([&] { documents(record); }), HasSubstr(message));
  }
}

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

TEST_F(DataFiles, MasksChooseTheTargets) {
  EXPECT_THAT(documents(R"({"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, -100],)"
                        R"( "completion_mask": [0, 0, 1, 1], "assistant_masks": [1, 1, 1, 1]})"
                        "\n"
                        R"({"input_ids": [1, 2, 3], "assistant_masks": [false, true, false]})"),
              ElementsAre(Document{{1, 2, 3, 4}, {-100, -100, 3, -100}},
                          Document{{1, 2, 3}, {-100, 2, -100}}));
  EXPECT_EQ(report.targets, 2);
  EXPECT_THAT(data_notices(spec, report), IsEmpty());
  documents(R"({"input_ids": [1, 2], "completion_mask": [1, 0]})");
  EXPECT_THAT(data_notices(spec, report), ElementsAre(HasSubstr("no target at all")));
}

TEST_F(DataFiles, APackedRecordGivesItsDocumentsAndEachIsCutAlone) {
  spec.max_length = 2;
  for (const std::string field : {R"("seq_lengths": [2, 3])", R"("position_ids": [0, 1, 0, 1, 2])",
                                  R"("attention_mask": [1, 1, 2, 2, 2])"}) {
    EXPECT_THAT(
        documents(R"({"input_ids": [1, 2, 3, 4, 5], )" + field + "}"),
        ElementsAre(Document{{1, 2}, {1, 2}}, Document{{3, 4}, {3, 4}}, Document{{5}, {5}}));
    EXPECT_EQ(report.records, 1);
    EXPECT_EQ(report.dropped_targets, 1);
  }
}

TEST_F(DataFiles, FieldsThatChangeNothingAreAccepted) {
  EXPECT_THAT(documents(R"({"input_ids": [1, 2], "loss_weight": 1.0, "segment_ids": [0, 0]})"),
              ElementsAre(Document{{1, 2}, {1, 2}}));
  // As when only the tokens were truncated.
  EXPECT_THAT(documents(R"({"input_ids": [1, 2], "attention_mask": [1, 1, 1]})"),
              ElementsAre(Document{{1, 2}, {1, 2}}));
}

TEST_F(DataFiles, TheManyPiecesOfALongRecordComeBackInAnyOrder) {
  spec.max_length = 1;
  const auto pieces =
      documents("{\"prompt\": \"ab\", \"completion\": \"cdefghij\"}\n{\"text\": \"\"}");
  ASSERT_EQ(pieces.size(), 12);
  EXPECT_EQ(pieces[1], (Document{{'b'}, {-100}}));
  EXPECT_EQ(pieces[9], (Document{{'j'}, {'j'}}));
}

TEST(Chats, GetTheUsualRolesOneSystemTurnAndTheirTargets) {
  const DataSpec spec;
  const auto chat = [&](const std::string& first_turns) {
    const Record record(R"({"system": "s", "conversations": [)" + first_turns + R"(
        {"from": "Human", "value": "a"},
        {"from": "function_call", "value": {"name": "f"}, "weight": 0},
        {"from": "observation", "value": "b"}, {"from": "gpt", "value": [{"text": "c"}]}]})",
                        known_fields(spec), "");
    std::set<std::string> unused;
    return text_of(record, spec, unused);
  };
  EXPECT_EQ(chat(""), Json::parse(R"({"messages": [
      {"role": "system", "content": "s"}, {"role": "user", "content": "a"},
      {"weight": 0, "role": "assistant", "content": "",
       "tool_calls": [{"type": "function", "function": {"name": "f"}}]},
      {"role": "tool", "content": "b"}, {"role": "assistant", "content": "c"}],
      "targets": [4], "arguments": {}})"));
  EXPECT_EQ(chat(R"({"from": "system", "value": "s"},)"), chat(""));
}

// As unordered JSON, in which the order of keys does not count.
nlohmann::json chat_of_turns(const std::vector<std::pair<std::string, Json>>& turns) {
  Json messages = Json::array();
  for (const auto& [role, content] : turns)
    messages.push_back({{"role", role}, {"content", content}});
  const DataSpec spec;
  std::set<std::string> unused;
  const Record record(to_text({{"messages", messages}}), known_fields(spec), "");
  return nlohmann::json::parse(to_text(text_of(record, spec, unused)));
}

TEST(Chats, ACallIsTheAssistantsTurnAndItsAnswerIsATools) {
  const auto expected = nlohmann::json::parse(R"({"messages": [
      {"role": "user", "content": "a"},
      {"role": "assistant", "content": "",
       "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]},
      {"role": "tool", "content": "b"}, {"role": "assistant", "content": "c"}],
      "targets": [1, 3], "arguments": {}})");
  const std::string call = R"({"name": "f", "arguments": {"x": 1}})";
  for (const auto& [role, content, answer] :
       std::vector<std::tuple<std::string, Json, std::string>>{
           {"tool_call", call, "tool_response"},
           {"function_call", "\n[" + call + "]", "observation"},
           {"Function-Call", Json::parse(call), "function"},
           {"tool_use", R"({"name": "f", "input": {"x": 1}})", "tool_result"},
           {"toolCalls", R"({"type": "function", "function": )" + call + "}", "tool_output"}}) {
    EXPECT_EQ(chat_of_turns({{"user", "a"}, {role, content}, {answer, "b"}, {"assistant", "c"}}),
              expected)
        << role;
  }
  EXPECT_EQ(chat_of_turns({{"user", "a"}, {"tool_call", "f(x=1)"}}),
            chat_of_turns({{"user", "a"}, {"assistant", "f(x=1)"}}));
}

TEST(Chats, CallsJoinTheAssistantsWordsAndEachOther) {
  EXPECT_EQ(chat_of_turns({{"assistant", "a"},
                           {"tool_call", R"({"name": "f"})"},
                           {"tool_call", R"({"name": "g"})"}}),
            nlohmann::json::parse(R"({"messages": [{"role": "assistant", "content": "a",
                "tool_calls": [{"type": "function", "function": {"name": "f"}},
                               {"type": "function", "function": {"name": "g"}}]}],
                "targets": [0], "arguments": {}})"));
}

TEST_F(DataFiles, ABadAnswerIsRefusedHoweverItsLabelIsSpelled) {
  const auto labelled = [](const std::string& label) {
    return R"({"prompt": "a", "completion": "b", "label": )" + label + "}";
  };
  for (const std::string& text : std::vector<std::string>{
           labelled("0"), labelled("0.0"), labelled("-1"), labelled(R"("0")"),
           labelled(R"(" FALSE")"), labelled(R"("0,0")"), labelled(R"("no")"),
           "prompt,completion,label\na,b,1\na,b,0.0",
           R"({"instruction": "a", "output": "b", "kto_tag": false})",
           R"({"input_ids": [1, 2], "completion_mask": [0, 1], "label": 0})"}) {
    EXPECT_THAT(input_error([&] { documents(text); }), HasSubstr("marks a bad answer")) << text;
  }
  for (const char* label : {"true", "1", R"("1.0")", R"("")", "null", R"("0day")"})
    EXPECT_EQ(documents(labelled(label)).at(0).targets(), 2) << label;
  // The class of a text is no judgement of it.
  EXPECT_EQ(documents(R"({"text": "a", "label": 0})").size(), 1);
  EXPECT_EQ(documents(R"({"input_ids": [1], "label": 0})").size(), 1);
}

TEST_F(DataFiles, AllPartsOfAnInstructionAreThePrompt) {
  const auto expected = documents(R"({"prompt": "s\n\na\n\nb", "completion": "c"})");
  const std::string alpaca = R"({"system": "s", "instruction": "a", "input": "b", "output": "c"})";
  EXPECT_EQ(documents(alpaca), expected);
  EXPECT_EQ(documents("Instruction,Context,Response,System\na,b,c,s"), expected);
  EXPECT_THAT(data_notices(spec, report), IsEmpty());
  spec.prompt_field = "instruction";
  spec.completion_field = "output";
  EXPECT_EQ(documents(alpaca), expected);
}

TEST_F(DataFiles, TextOfAnotherFormIsNamedUntilItIsSetAside) {
  const std::string table = "text,instruction,output\nab,a,b";
  EXPECT_EQ(documents(table).at(0).targets(), 2);
  EXPECT_THAT(data_notices(spec, report), ElementsAre(HasSubstr("instruction, output unused")));
  spec.ignore_fields = {"Text"};
  EXPECT_EQ(documents(table).at(0).labels, (std::vector<int64_t>{-100, 'b', 256}));
  EXPECT_THAT(data_notices(spec, report), IsEmpty());
}

TEST_F(DataFiles, ATablesCellsMayHoldListsAndItsTextStaysText) {
  EXPECT_THAT(documents("input_ids,labels,text\n\"[1, 2]\",,x\n,,[1"),
              ElementsAre(Document{{1, 2}, {1, 2}}, Document{{'[', '1', 256}, {'[', '1', 256}}));
}

TEST_F(DataFiles, OverlongRecordsAreSplitTruncatedOrRefusedAndAlwaysCounted) {
  const std::string text = R"({"input_ids": [1, 2, 3, 4, 5]})";
  spec.max_length = 2;
  EXPECT_THAT(documents(text),
              ElementsAre(Document{{1, 2}, {1, 2}}, Document{{3, 4}, {3, 4}}, Document{{5}, {5}}));
  EXPECT_EQ(data_notices(spec, report).at(0),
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
      {R"({"question": "a", "completion": NaN})", "this one has completion (null), question"},
      {R"({"text": 3})", "text is 3; it must be a string"},
      {R"({"input_ids": []})", "input_ids is empty"},
      {R"({"input_ids": [1, 300]})",
       "input_ids[1] is 300; it must be a whole number from 0 to 299"},
      {R"({"input_ids": [1.5]})", "input_ids[0] is 1.5"},
      {R"({"input_ids": [1], "labels": [-1]})", "labels[0] is -1"},
      {R"({"input_ids": [1, 2], "labels": [2]})", "1 labels for 2 input_ids"},
      {R"({"input_ids": [1, 0], "attention_mask": [1, 0]})", "store the record unpadded"},
      {R"({"input_ids": [1, 2], "completion_mask": [1]})", "completion_mask has 1 values for 2"},
      {R"({"input_ids": [1], "assistant_masks": [2]})", "assistant_masks[0] is 2"},
      {R"({"input_ids": [1, 2], "seq_lengths": [1]})", "seq_lengths adds up to 1, for 2"},
      {R"({"input_ids": [1, 2], "position_ids": [5, 6]})", "position_ids must count 0, 1, 2"},
      {R"({"input_ids": [1, 2], "position_ids": [0, 1], "seq_lengths": [1, 1]})",
       "position_ids and seq_lengths divide the record differently"},
      {R"({"input_ids": [1, 2], "shift_labels": [2, -100]})", "shift_labels is not supported"},
      {R"({"input_ids": [1, 2], "attention_mask": [1, 2, 2]})", "is not as long as input_ids"},
      {R"({"text": "a", "loss_mask": [1]})", "loss_mask needs input_ids"},
      {R"({"Text": "a", "TEXT": "b"})", "two fields are called text"},
      {R"({"prompt": "a", "completion": "b", "label": false})", "label is false"},
      {R"({"instruction": "a", "output": "b", "history": [["c", "d"]]})", "history needs a chat"},
      {R"({"messages": [{"role": "user", "content": "a"}], "images": ["b"]})", "images is not"},
      {R"({"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]})", "weight of a turn"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "only text"},
      {R"({"messages": [{"role": "gpt", "content": "a"}], "label": "False"})", "a bad answer"},
      {R"({"messages": [{"role": "tool_call", "content": "{}"}]})", "an object with a name"},
      {R"({"instruction": "a", "output": "b", "images": ["c"]})", "images is not supported"},
      {R"({"text": "a", "loss_weight": 0})", "loss_weight is not 1"},
      {R"({"input_ids": [1, 2], "segment_ids": [0, 1]})", "segment_ids divides the record"},
      {R"({"system": "a", "messages": [{"role": "system", "content": "b"}]})", "system differs"},
      {R"({"conversations": ["a"]})", "conversations must be an array of objects"}};
  for (const auto& [line, cause] : cases) {
    EXPECT_THAT(input_error([&] { documents("{\"text\": \"\"}\n\n" + line); }),
                AllOf(HasSubstr("d.jsonl:3: "), HasSubstr(cause)));
  }
  EXPECT_THAT(input_error([&] { documents("\n"); }), HasSubstr("holds no record"));
  EXPECT_THAT(input_error([&] { documents("\xFF\xFE{"); }), HasSubstr("not UTF-8"));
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

TEST_F(DataFiles, LengthAndCountBesideDocumentsAreNoHistogram) {
  for (const char* text : {"text,length,count\nab,5,7", "Length,Count,prompt,completion\n5,7,a,b",
                           "input_ids,length,count\n\"[1, 2, 3]\",5,7"}) {
    EXPECT_THAT(lengths(text).counts, ElementsAre(Pair(3, 1))) << text;
  }
  EXPECT_THAT(lengths("length,count,share\n5,7,100%").counts, ElementsAre(Pair(5, 7)));
  const std::string unclear = "Body,length,count\n,5,3\nab,5,4";
  EXPECT_THAT(input_error([&] { lengths(unclear); }),
              HasSubstr("d.csv:3: the column Body holds text"));
  spec.ignore_fields = {"body"};
  EXPECT_THAT(lengths(unclear).counts, ElementsAre(Pair(5, 7)));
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

TEST(SeededData, OfAnySizeIsCountedFromASampleAndSaysSo) {
  const DataSpec spec{.limit = 1'000'000'000, .min_length = 90, .max_length = 90};
  const auto dataset = seeded_dataset(spec, 300, 1);
  EXPECT_EQ(dataset->report().tokens, 90'000'000'000);
  EXPECT_THAT(data_notices(spec, dataset->report()), ElementsAre(HasSubstr("is estimated")));
}

}  // namespace
}  // namespace twinstep
