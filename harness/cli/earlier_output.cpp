#include "harness/cli/earlier_output.h"

#include "harness/cli/arguments.h"

#include <fcntl.h>
#include <output_marks_txt.h>
#include <sys/stat.h>
#include <unistd.h>

namespace twinstep {
namespace {

void spoil(const char* path) {
  constexpr std::string_view kError =
      R"({"format": "twinstep-result/1", "verdict": "error", "scenarios": [],)"
      R"( "reason": "the command was stopped while it started"})";
  if (!is_earlier_output(path) || unlink(path) != 0) return;  // a hard link keeps the old result
  const int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
  if (file < 0) return;
  std::ignore = write(file, kError.data(), kError.size());  // an empty file is no pass either
  close(file);
}

}  // namespace

bool is_earlier_output(const char* path) {
  if (struct stat status{}; lstat(path, &status) != 0 || !S_ISREG(status.st_mode)) return false;
  std::array<char, 1024> bytes{};
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  const std::string_view start(bytes.data(),
                               std::max<ssize_t>(read(file, bytes.data(), bytes.size()), 0));
  close(file);
  for (std::string_view marks = kOutputMarksTxt; !marks.empty();) {
    const std::string_view mark = marks.substr(0, marks.find('\n'));
    if (start.find(mark) != std::string_view::npos) return true;
    marks.remove_prefix(mark.size() + 1);
  }
  return false;
}

void spoil_earlier_outputs(int argc, char** argv, char** /*environment*/) {
  // The program's own children have no outputs, and the results that `report` names are inputs.
  if (argc < 2 || argv[1][0] == '-' || std::string_view(argv[1]) == "report") return;
  const auto count = std::find(argv, argv + argc, std::string_view("--")) - argv;
  for (const std::string_view help : {"-h", "--help"}) {
    if (std::count(argv, argv + count, help) > 0) return;
  }
  for (int i = 2; i < count; ++i) {
    const std::string_view word = argv[i];
    for (const std::string_view flag : names_of(Output{})) {
      if (!word.starts_with(flag)) continue;
      if (word == flag && i + 1 < argc) spoil(argv[i + 1]);
      if (word.substr(flag.size()).starts_with('=')) spoil(argv[i] + flag.size() + 1);
    }
  }
}

}  // namespace twinstep
