#include "harness/contract/version.h"

namespace twinstep {

const char* version() { return TWINSTEP_VERSION; }

}  // namespace twinstep
