#include "harness/io/version.h"

namespace twinstep {

const char* version() { return TWINSTEP_VERSION; }

}  // namespace twinstep
