#include "harness/judge/stages/counter_check.h"

#include "harness/judge/stages/exact.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace twinstep {
namespace {

// Attention works in tiles, so a query may meet up to this many keys that are masked.
constexpr int64_t kMostMaskedKeys = 128;

Comparison compare_flops(const std::string& quantity, FlopCount found, FlopCount expected,
                         FlopCount earlier) {
  Comparison comparison = compare_counts(Stage::counters, quantity, found, expected);
  if (comparison.passes() || earlier == 0) return comparison;
  // Is it the step's own count, plus some other multiple of the earlier total than 1?
  const double surplus = (found.approximate() - expected.approximate()) / earlier.approximate();
  const int64_t times = std::llround(std::clamp(1 + surplus, 0.0, 1e9));
  if (found + earlier == earlier * times + expected) {
    comparison.hint += times == 0 ? ": the total of the earlier steps was lost"
                                  : fmt::format(": the earlier steps count {} times", times);
  }
  return comparison;
}

/// What a step's micro-batches must hold, by their documents.
struct Rows {
  int64_t all = 0;
  int64_t with_target = 0;
  std::vector<int64_t> shared;  // by document: the tokens that an earlier one there begins with
};

Rows rows_needed(const BatchSpec& batch, const StepRecord& record) {
  Rows rows;
  auto document = record.documents.begin();
  for (const std::vector<int64_t>& micro_batch : record.rows) {
    std::map<std::pair<int64_t, int64_t>, int64_t>
        tree;  // a token's row, by the row before and its id
    std::set<int64_t> with_target;
    for (size_t i = 0; i < micro_batch.size() && document != record.documents.end();
         ++i, ++document) {
      if (!batch.packs_trees()) tree.clear();
      const int64_t before = rows.all;
      for (int64_t place = 0, row = -1; place < document->length(); ++place) {
        if (place > 0 && document->labels[place] != kIgnoredLabel) with_target.insert(row);
        const auto [node, is_new] = tree.try_emplace({row, document->input_ids[place]}, rows.all);
        rows.all += is_new ? 1 : 0;
        row = node->second;
      }
      rows.shared.push_back(document->length() - (rows.all - before));
    }
    rows.with_target += std::ssize(with_target);
  }
  return rows;
}

/// Multiply-adds: the least that a trainer with a fused attention does, and the most.
struct WorkBounds {
  FlopCount least;
  FlopCount most;
};

// A linear layer is one product forward and two backward. Attention is two forward, and five
// backward, since it computes the scores again. Recomputation repeats the forward ones, though it
// may leave out a layer's last.
WorkBounds work_of_document(const TrainingSpec& spec, int64_t shared, int64_t rows) {
  const int64_t again = spec.recompute ? 1 : 0;
  const int64_t hidden = spec.model.hidden_size;
  WorkBounds work;
  for (const LayerSpec& layer : spec.model.layers) {
    const AttentionSpec& attention = layer.attention;
    const int64_t last = layer.mlp.size * hidden;
    const int64_t others =
        2 * (attention.heads + attention.kv_heads) * attention.head_dim * hidden +
        (layer.mlp.gated ? 2 : 1) * last;
    const int64_t qkv = (attention.heads + 2 * attention.kv_heads) * attention.head_dim * hidden;
    const bool is_last = &layer == &spec.model.layers.back();
    work.least += FlopCount(rows) * (is_last ? (3 + again) * qkv : (3 + again) * others + 3 * last);
    work.most += FlopCount(rows) * (3 + again) * (others + last);

    int64_t visible = 0;
    int64_t in_tiles = 0;
    for (int64_t query = shared + 1; query <= shared + rows; ++query) {
      const int64_t keys = std::min(query, attention.window.value_or(query));
      visible += keys;
      in_tiles += std::min(keys + kMostMaskedKeys, shared + rows);
    }
    const FlopCount per_pair = (7 + 2 * again) * attention.heads * attention.head_dim;
    work.least += per_pair * visible;
    work.most += per_pair * in_tiles;
  }
  return work;
}

// The least that follows the last block's attention. Only a row with a target needs it.
FlopCount late_work_of_row(const TrainingSpec& spec) {
  const LayerSpec& layer = spec.model.layers.back();
  const int64_t last = layer.mlp.size * spec.model.hidden_size;
  const int64_t others = layer.attention.heads * layer.attention.head_dim * spec.model.hidden_size +
                         (layer.mlp.gated ? 2 : 1) * last;
  return (spec.recompute ? 4 : 3) * others + 3 * last;
}

Comparison compare_executed(const TrainingSpec& spec, const StepRecord& record, const Rows& needed,
                            FlopCount found, FlopCount earlier) {
  int64_t targets = 0;
  for (const Document& document : record.documents) targets += document.targets();
  const FlopCount head = FlopCount(3) * spec.model.hidden_size * spec.model.vocab_size;
  FlopCount most = earlier + 2 * head * targets;
  FlopCount least = earlier + 2 * (head + late_work_of_row(spec)) * needed.with_target;
  auto shared = needed.shared.begin();
  for (const std::vector<int64_t>& micro_batch : record.rows) {
    for (const int64_t rows : micro_batch) {
      const WorkBounds work =
          work_of_document(spec, shared == needed.shared.end() ? 0 : *shared++, rows);
      least += 2 * work.least;
      most += 2 * work.most;
    }
  }
  Comparison comparison =
      compare_counts(Stage::counters, "executed FLOPs", found, std::clamp(found, least, most));
  if (!comparison.passes()) {
    comparison.hint = fmt::format("counted {}, and the products come to between {} and {}",
                                  found.decimal(), least.decimal(), most.decimal());
  }
  return comparison;
}

}  // namespace

Comparison compare_numbers(const std::string& quantity, double found, double expected,
                           double allowed) {
  Comparison comparison{.stage = Stage::counters,
                        .quantity = quantity,
                        .error = std::abs(found - expected),
                        .allowed = allowed};
  if (!comparison.passes()) {
    comparison.hint = fmt::format("it is {}, and should be {}", found, expected);
  }
  return comparison;
}

Comparisons compare_totals(const Progress& found, const Progress& expected,
                           const Progress& earlier) {
  Comparisons all{
      compare_counts(Stage::counters, "count of steps", found.steps, expected.steps),
      compare_counts(Stage::counters, "count of updates", found.updates, expected.updates)};
  for (const auto& [name, count] : kFlopConventions) {
    if (count == &Flops::executed) continue;
    all.push_back(compare_flops(fmt::format("{} FLOPs", name), found.flops.*count,
                                expected.flops.*count, earlier.flops.*count));
  }
  all.push_back(compare_numbers("loss scale", found.loss_scale, expected.loss_scale, 0));
  all.push_back(compare_counts(Stage::counters, "count of updates at this loss scale",
                               found.steps_at_scale, expected.steps_at_scale));
  return all;
}

Comparisons compare_work(const TrainingSpec& spec, const StepRecord& record, FlopCount executed,
                         FlopCount earlier) {
  int64_t largest = 0;
  int64_t all_rows = 0;
  for (const std::vector<int64_t>& micro_batch : record.rows) {
    const int64_t rows = std::reduce(micro_batch.begin(), micro_batch.end());
    largest = std::max(largest, rows);
    all_rows += rows;
  }
  const Rows needed = rows_needed(spec.batch, record);

  Comparisons all{compare_executed(spec, record, needed, executed, earlier),
                  compare_counts(Stage::counters, "rows of a micro-batch", largest,
                                 std::min(largest, spec.batch.micro_batch_tokens))};
  if (spec.batch.packing)
    all.push_back(compare_counts(Stage::counters, "packed rows", all_rows, needed.all));
  return all;
}

}  // namespace twinstep
