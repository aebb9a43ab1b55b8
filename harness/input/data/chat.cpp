#include "harness/input/data/chat.h"

#include "harness/io/errors.h"

#include <map>

namespace twinstep {
namespace {

// Any other role is left to the template.
std::string usual_role(const std::string& role) {
  static const std::map<std::string, std::string> roles{{"system", "system"},
                                                        {"user", "user"},
                                                        {"human", "user"},
                                                        {"assistant", "assistant"},
                                                        {"gpt", "assistant"},
                                                        {"chatgpt", "assistant"},
                                                        {"bot", "assistant"},
                                                        {"model", "assistant"},
                                                        {"tool", "tool"},
                                                        {"observation", "tool"},
                                                        {"function_response", "tool"}};
  const auto found = roles.find(lower_case(role));
  return found == roles.end() ? role : found->second;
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
      const bool wanted = make_usual(turn);
      if (!turn["role"].is_string() || !(turn.contains("content") || turn.contains("tool_calls")))
        refuse_turns(field);
      if (trained && wanted && turn["role"] == "assistant") targets_.push_back(messages_.size());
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
    if (turn["role"] == "function_call") {  // ShareGPT's turn for a call
      const Json calls = decoded(turn["content"], record_.where);
      turn = {{"role", "assistant"}, {"content", ""}};
      for (const Json& call : calls.is_array() ? calls : Json::array({calls}))
        turn["tool_calls"].push_back({{"type", "function"}, {"function", call}});
    }
    if (turn.contains("content") && turn["content"].is_array())
      turn["content"] = text_of_parts(turn["content"]);
    return trained;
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
