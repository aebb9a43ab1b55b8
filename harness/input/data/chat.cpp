#include "harness/input/data/chat.h"

#include "harness/io/errors.h"

#include <algorithm>
#include <map>

namespace twinstep {
namespace {

constexpr const char* kCallRole = "tool_call";

// Any other role is left to the template.
std::string usual_role(const std::string& role) {
  static const std::map<std::string, std::set<std::string>> spellings{
      {"system", {"system"}},
      {"user", {"user", "human"}},
      {"assistant", {"assistant", "gpt", "chatgpt", "bot", "model", "ai"}},
      {kCallRole,
       {"toolcall", "toolcalls", "tooluse", "toolrequest", "functioncall", "functioncalls"}},
      {"tool",
       {"tool", "toolresponse", "toolresponses", "toolresult", "toolresults", "tooloutput",
        "function", "functionresponse", "functionresult", "functionoutput", "functioncalloutput",
        "observation"}}};
  std::string letters = lower_case(role);
  std::erase_if(letters, [](char c) { return c == '_' || c == '-' || c == ' '; });
  for (const auto& [usual, names] : spellings) {
    if (names.contains(letters)) return usual;
  }
  return role;
}

void rename(Json& turn, const char* from, const char* to) {
  if (!turn.contains(from) || turn.contains(to)) return;
  Json value = turn[from];
  turn.erase(from);
  turn[to] = std::move(value);
}

class Chat {
 public:
  Chat(const Record& record, const DataSpec& spec) : record_(record), spec_(spec) {}

  void add_turns(const std::string& field, bool trained) {
    const Json turns = record_.structure(field);
    if (!turns.is_array()) refuse_turns(field);
    for (const Json& each : turns) {
      Json turn = decoded(each, record_.where);
      if (!turn.is_object()) refuse_turns(field);
      const bool wanted = make_usual(turn) && trained;
      const bool is_call = turn["role"] == kCallRole;
      if (is_call) make_assistants_call(turn);
      if (turn.contains("content") && turn["content"].is_array())
        turn["content"] = text_of_parts(turn["content"]);
      if (!turn["role"].is_string() || !(turn.contains("content") || turn.contains("tool_calls")))
        refuse_turns(field);
      if (is_call && continues_last_turn(turn, wanted)) {
        for (const Json& call : turn["tool_calls"]) messages_.back()["tool_calls"].push_back(call);
        continue;
      }
      if (wanted && turn["role"] == "assistant") targets_.push_back(messages_.size());
      messages_.push_back(std::move(turn));
    }
  }

  Json finish(const std::string& system, const std::string& field) {
    if (messages_.empty()) refuse_turns(field);
    if (!system.empty() && messages_[0]["role"] != "system") {
      messages_.insert(messages_.begin(), Json{{"role", "system"}, {"content", system}});
      for (size_t& target : targets_) ++target;
    } else if (!system.empty() && messages_[0].value("content", Json()) != system) {
      record_.refuse("system", "differs from the chat's own system turn");
    }
    return {{"messages", messages_}, {"targets", targets_}, {"arguments", arguments()}};
  }

 private:
  [[noreturn]] void refuse_turns(const std::string& field) const {
    throw InputError(
        "{}: {} must be an array of objects with a role and a content, or a from and a value",
        record_.where, field);
  }

  // Returns whether the turn may be trained on.
  bool make_usual(Json& turn) const {
    for (const std::string& name : spec_.ignore_fields) turn.erase(name);
    const bool trained = is_trained(turn);
    rename(turn, "from", "role");
    rename(turn, "value", "content");
    if (turn["role"].is_string()) turn["role"] = usual_role(turn["role"]);
    return trained;
  }

  // Agents' data gives a call a turn of its own, but it is the assistant who writes it. One that
  // is no JSON is in the model's own notation already, and stays text.
  void make_assistants_call(Json& turn) const {
    turn["role"] = "assistant";
    if (!turn.value("tool_calls", Json()).empty()) return;
    Json calls = turn.value("content", Json());
    if (calls.is_array() && !calls.empty() && calls[0].contains("text"))
      calls = text_of_parts(calls);
    if (calls.is_string()) {
      const std::string text = calls;
      const Json parsed = decoded(
          text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size())), record_.where);
      if (parsed.is_string()) return;
      calls = parsed;
    }
    turn["content"] = "";
    turn["tool_calls"] = Json::array();
    for (const Json& call : calls.is_array() ? calls : Json::array({calls}))
      turn["tool_calls"].push_back(usual_call(call));
  }

  Json usual_call(Json call) const {
    if (call.contains("function") && call["function"].contains("name")) return call;
    if (!call.contains("name")) {
      throw InputError("{}: a turn's call is {}; it must be an object with a name and arguments",
                       record_.where, abbreviated(call));
    }
    for (const char* name : {"parameters", "args", "input"}) rename(call, name, "arguments");
    Json usual{{"type", "function"}, {"function", call}};
    if (call.contains("id")) usual["id"] = call["id"];
    return usual;
  }

  // Calls that follow the assistant's words, or each other, are one turn: no end mark parts them.
  bool continues_last_turn(const Json& call, bool wanted) const {
    if (messages_.empty() || messages_.back()["role"] != "assistant") return false;
    const bool last_wanted = !targets_.empty() && targets_.back() + 1 == messages_.size();
    const auto has_words = [&](const char* name) {
      const Json words = call.value(name, Json());
      return !words.is_null() && words != "";
    };
    const Json earlier_calls = messages_.back().value("tool_calls", Json());
    return wanted == last_wanted && call.contains("tool_calls") &&
           (earlier_calls.is_null() || earlier_calls.is_array()) &&
           std::ranges::none_of(std::array{"content", "reasoning_content", "reasoning", "thinking"},
                                has_words);
  }

  bool is_trained(const Json& turn) const {
    if (!turn.value("train_detail", Json()).empty())
      record_.refuse("train_detail", "of a turn is not supported");
    bool trained = true;
    for (const char* name : {"weight", "train", "training", "loss", "loss_mask"}) {
      const Json mark = turn.value(name, Json());
      if (mark.is_null() || mark == 1 || mark == true) continue;
      if (mark != 0 && mark != false) record_.refuse(name, "of a turn must be 0 or 1");
      trained = false;
    }
    return trained;
  }

  std::string text_of_parts(const Json& parts) const {
    std::string text;
    for (const Json& part : parts) {
      if (!part.is_object() || !part.value("text", Json()).is_string()) {
        throw InputError("{}: a turn's content has the part {}; only text is supported",
                         record_.where, abbreviated(part));
      }
      text += part["text"].get<std::string>();
    }
    return text;
  }

  Json objects(const char* name) const {
    Json list = record_.structure(name);
    if (!list.is_array()) record_.refuse(name, "must be an array");
    for (Json& each : list) each = decoded(each, record_.where);
    return list;
  }

  Json arguments() const {
    Json arguments = Json::object();
    if (record_.filled("chat_template_kwargs")) {
      arguments = record_.structure("chat_template_kwargs");
      if (!arguments.is_object()) record_.refuse("chat_template_kwargs", "must be an object");
    }
    for (const char* name : {"tools", "documents"}) {
      if (record_.filled(name)) arguments[name] = objects(name);
    }
    if (record_.filled("functions")) {  // OpenAI's older form of tools
      if (arguments.contains("tools")) record_.refuse("functions", "stands beside tools");
      for (const Json& function : objects("functions"))
        arguments["tools"].push_back({{"type", "function"}, {"function", function}});
    }
    return arguments;
  }

  const Record& record_;
  const DataSpec& spec_;
  Json messages_ = Json::array();
  std::vector<size_t> targets_;
};

}  // namespace

Json chat_of(const Record& record, const DataSpec& spec, const std::string& system,
             const std::string& prompt, const std::string& answer) {
  Chat chat(record, spec);
  if (!prompt.empty()) chat.add_turns(prompt, /*trained=*/false);
  chat.add_turns(answer, /*trained=*/true);
  return chat.finish(system, answer);
}

void note_unusual_roles(const Json& chat, std::set<std::string>& roles) {
  constexpr size_t kMostNoted = 8;
  static const std::set<std::string> usual{"system", "developer", "user", "assistant", "tool"};
  for (const Json& turn : chat["messages"]) {
    const std::string role = turn["role"];
    if (!usual.contains(role) && roles.size() < kMostNoted) roles.insert(role);
  }
}

}  // namespace twinstep
