#include "harness/cli/outputs.h"

#include "harness/cli/earlier_output.h"
#include "harness/cli/streams.h"
#include "harness/cli/terminal_observer.h"
#include "harness/io/errors.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/result/ci_formats.h"
#include "harness/result/result_json.h"
#include "harness/workflows/command_line.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

CommandResult stopped(ExitCode code, const std::string& message) {
  return {.exit_code = code,
          .json = error_json(message),
          .results = {{.name = "twinstep", .exit_code = code, .reason = message}}};
}

Path resolved(const Path& path) {
  std::error_code error;  // a pipe behind /dev/stdout has no canonical path
  const Path found = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : found;
}

InputError names_an_input(Output kind, const Path& path) {
  return InputError("{} {}: that is an input of this command; name another file", name_of(kind),
                    path.string());
}

// Whether `file` is the input, or is read as part of an input folder of scenarios or of a trace.
bool belongs_to(const Path& input, const Path& file) {
  std::error_code error;
  if (!fs::is_directory(input, error)) return fs::equivalent(file, input, error);
  const std::string name = file.filename();
  return resolved(file).string().starts_with((resolved(input) / "").string()) &&
         (name.ends_with(".toml") || name == "trace.json" || name.starts_with("step-"));
}

void require_fit(Output kind, const Path& path, const Invocation& invocation) {
  std::error_code error;
  const Path folder = fs::absolute(path, error).parent_path();
  const Path& made = invocation.made_folder;
  const bool will_exist = !made.empty() && resolved(made / "") == resolved(folder / "");
  if (path.empty() || fs::is_directory(path, error) ||
      (!will_exist && !fs::is_directory(folder, error))) {
    throw InputError("{} {}: name a file in a folder that exists", name_of(kind), path.string());
  }
  if (!fs::is_regular_file(path, error) || fs::file_size(path) == 0) return;
  for (const Path& input : invocation.inputs) {
    if (belongs_to(input, path)) throw names_an_input(kind, path);
  }
}

CommandResult write_report(const Path& page, const Json& json) {
  const TemporaryFolder folder;
  const Path file = folder.path() / "result.json";
  write_atomically(file, {to_text(json)});
  return report_command({.results = {file}, .out = page});
}

}  // namespace

void Outputs::prepare(const Invocation& invocation) {
  // Done now, since a signal would leave no time for it.
  void_earlier(invocation, "the command was stopped, or is still running");
  for (const auto& [kind, path] : invocation.outputs) {
    require_fit(kind, path, invocation);
    for (const auto& [earlier, taken] : files_) {
      if (resolved(path) != resolved(taken) || fs::is_other(path)) continue;
      throw InputError("{} and {} both name {}; name two files", name_of(kind), name_of(earlier),
                       resolved(path).string());
    }
    files_[kind] = path;
  }
}

void Outputs::void_earlier(const Invocation& invocation, const std::string& reason) {
  words_ = invocation.words;
  for (const auto& [kind, path] : invocation.outputs) {
    if (!is_earlier_output(path.c_str())) continue;
    if (kind < Output::report) {
      write_atomically(path, {contents(kind, stopped(ExitCode::unfinished, reason))});
    } else {
      fs::remove(path);
    }
  }
}

ExitCode Outputs::write(CommandResult result) const {
  if (result.json.contains("scenarios")) result.json["command"] = command_line(words_);
  ExitCode code = ExitCode::ok;
  for (const auto& file : files_) {
    const CommandResult written = guarded([&] {
      const auto& [kind, path] = file;
      if (was_input(path)) throw names_an_input(kind, path);
      if (kind == Output::report) return write_report(path, result.json);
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
    TerminalObserver().end_progress();
    print_error("twinstep: {}\n", message_of(error));
    const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    return stopped(bad_input ? ExitCode::bad_input : ExitCode::unfinished, message_of(error));
  }
}

}  // namespace twinstep
