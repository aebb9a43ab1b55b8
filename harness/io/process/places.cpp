#include "harness/io/process/places.h"

namespace twinstep {
namespace {

Path installed_data() { return own_program().parent_path().parent_path() / "share" / "twinstep"; }

}  // namespace

Path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::optional<Path> own_checkout() {
  if (std::filesystem::is_directory(installed_data() / "scenarios")) return std::nullopt;
  return TWINSTEP_CHECKOUT;
}

Path shipped_scenarios() { return own_checkout().value_or(installed_data()) / "scenarios"; }

Path shipped_recorder() {
  const std::optional<Path> checkout = own_checkout();
  return (checkout ? *checkout / "harness" : installed_data()) / "python" / "twinstep";
}

std::string shipped_python_path() {
  const std::optional<Path> checkout = own_checkout();
  if (!checkout) return installed_data() / "python";
  return (*checkout / "harness" / "python").string() + ":" + (*checkout / "reports").string();
}

}  // namespace twinstep
