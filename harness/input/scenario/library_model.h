#pragma once

// A model that we have no formula for, as the installed transformers builds and runs it without
// weights (twinstep/counting/).

#include "harness/io/process/line_process.h"
#include "harness/io/settings.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/model_spec.h"
#include "harness/spec/precision.h"

#include <variant>

namespace twinstep {

/// A config that only transformers can count.
struct LibraryConfig {
  Json settings;
  std::string where;    // begins its messages
  std::string refusal;  // of our own reader, if the family is one of ours
};

/// By our own families where they cover it. A misspelt key is refused in any case.
std::variant<ModelSpec, LibraryConfig> read_config_to_count(Settings config,
                                                            std::vector<std::string>& notices);

class LibraryModel {
 public:
  /// Of a step on one document.
  struct MultiplyAdds {
    FlopCount needed;  // without the head's
    FlopCount executed;
  };

  /// For documents of up to `length` tokens, by default the model's positions.
  LibraryModel(const LibraryConfig& config, Precision precision, std::optional<int64_t> length,
               bool is_only_length);

  MultiplyAdds of_document(int64_t length);

  std::string architecture;
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  std::optional<int64_t> positions;
  bool tied_head = false;
  std::vector<std::vector<Parameter>> groups;  // as `parameter_groups` has them
  int64_t per_target = 0;                      // multiply-adds of the head, forward and backward
  int64_t per_pair = 0;                        // of attention, forward, in all layers
  // Bytes that a token leaves for backward.
  double saved_in_blocks = 0;
  double saved_elsewhere = 0;
  std::vector<std::string> notices;  // what was counted, and what was not

 private:
  std::string where_;
  LineProcess process_;
  std::map<int64_t, MultiplyAdds> by_length_;
};

}  // namespace twinstep
