#include "harness/workflows/watch/watch_server.h"

#include "harness/io/errors.h"
#include "harness/workflows/watch/run_judge.h"

#include <poll.h>
#include <unistd.h>

#include <iostream>

namespace twinstep {
namespace {

constexpr int kMillisecondsOfRest = 500;

// The script sends nothing before it has an answer, so no line waits in the stream's buffer.
std::optional<Json> receive_message(const std::function<void()>& meanwhile = {}) {
  for (pollfd input{STDIN_FILENO, POLLIN, 0};
       meanwhile && poll(&input, 1, kMillisecondsOfRest) == 0;)
    meanwhile();
  std::string line;
  if (!std::getline(std::cin, line) || std::cin.eof()) return std::nullopt;
  return parse_python_json(line, "the watched run");
}

void send_answer(const Json& answer) { std::cout << to_text(answer) << '\n' << std::flush; }

void ask_for_run(size_t run) {
  send_answer({{"run", run}});
  if (!receive_message()) throw RunError("the run ended during a replay");
}

}  // namespace

void serve_watch() {
  std::optional<RunJudge> judge;
  try {
    const std::optional<Json> options = receive_message();
    if (!options) return;
    send_answer(judge.emplace(*options).orders());
    const auto keep_current = [&] { judge->keep_current(); };
    while (const std::optional<Json> message = receive_message(keep_current)) {
      if (message->at("kind") == "end") {
        judge->end(message->at("reason"));
        send_answer(Json::object());
        judge->finish_case();
        return;
      }
      judge->hear(*message, ask_for_run);
      send_answer(judge->orders());
      judge->keep_current();
    }
    judge->end("");
    judge->finish_case();
  } catch (const std::exception& error) {
    send_answer({{"error", message_of(error)}});
    if (judge) judge->end(message_of(error));
  }
}

}  // namespace twinstep
