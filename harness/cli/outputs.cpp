#include "harness/cli/outputs.h"

#include "harness/contract/temporary_folder.h"
#include "harness/result/ci_formats.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

CommandResult stopped(ExitCode code, const std::string& message) {
  return {code, error_json(message), {{.name = "twinstep", .exit_code = code, .reason = message}}};
}

Path resolved(const Path& path) {
  std::error_code error;  // as for a pipe behind /dev/stdout
  const Path found = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : found;
}

void require_fit(const std::string& flag, const Path& path, const Invocation& invocation) {
  std::error_code error;
  const Path folder = fs::absolute(path, error).parent_path();
  const Path& made = invocation.made_folder;
  const bool will_exist = !made.empty() && resolved(made / "") == resolved(folder / "");
  if (path.empty() || fs::is_directory(path, error) ||
      (!will_exist && !fs::is_directory(folder, error))) {
    throw InputError("{} {}: name a file in a folder that exists", flag, path.string());
  }
  if (!fs::is_regular_file(path, error) || fs::file_size(path) == 0) return;
  for (const Path& input : invocation.inputs) {
    if (fs::equivalent(path, input, error)) {
      throw InputError("{} {}: that is an input of this command; name another file", flag,
                       path.string());
    }
  }
}

CommandResult draw_report(const Path& page, const Json& json) {
  const TemporaryFolder folder;
  const Path file = folder.path() / "result.json";
  write_atomically(file, {to_text(json)});
  return report_command({.results = {file}, .out = page});
}

}  // namespace

void Outputs::prepare(const Invocation& invocation) {
  words_ = invocation.words;
  for (const auto& [kind, path] : invocation.outputs) {
    require_fit(name_of(kind), path, invocation);
    for (const auto& [earlier, taken] : files_) {
      if (resolved(path) != resolved(taken) || fs::is_other(path)) continue;
      throw InputError("{} and {} both name {}; name two files", name_of(kind), name_of(earlier),
                       resolved(path).string());
    }
    files_[kind] = path;
  }
  // A signal leaves no time to write, and an older result must not pass for this one's.
  const CommandResult unfinished =
      stopped(ExitCode::unfinished, "the command was stopped, or is still running");
  for (const auto& [kind, path] : files_) {
    if (kind < Output::report && fs::is_regular_file(fs::symlink_status(path))) {
      write_atomically(path, {contents(kind, unfinished)});
    }
  }
}

ExitCode Outputs::write(CommandResult result) const {
  if (result.json.contains("scenarios")) result.json["command"] = command_line(words_);
  ExitCode code = ExitCode::ok;
  for (const auto& file : files_) {
    const CommandResult written = guarded([&] {
      const auto& [kind, path] = file;
      if (kind == Output::report) return draw_report(path, result.json);
      if (kind < Output::report) write_atomically(path, {contents(kind, result)});
      return CommandResult{};
    });
    code = more_serious(code, written.exit_code);
  }
  return code;
}

std::string Outputs::contents(Output kind, const CommandResult& result) const {
  if (kind == Output::junit) return junit_xml(result.results, "twinstep." + words_.at(0));
  if (kind == Output::markdown) return markdown_comment(result.results, command_line(words_));
  return to_text(kind == Output::json ? result.json : google_benchmark_json(result.results), 1) +
         "\n";
}

CommandResult guarded(const std::function<CommandResult()>& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    clear_progress();
    fmt::print(stderr, "twinstep: {}\n", message_of(error));
    const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    return stopped(bad_input ? ExitCode::bad_input : ExitCode::unfinished, message_of(error));
  }
}

}  // namespace twinstep
