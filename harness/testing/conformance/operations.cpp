#include "harness/testing/conformance/operations.h"

#include "harness/testing/conformance/optimizer_step.h"
#include "optimized/backend/path_groups.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

struct Size {
  int64_t rows;
  int64_t width;
};

// No rows; below, at and beside the width of a vector and of a warp; several warps and strips.
constexpr std::array<Size, 10> kSizes{
    {{0, 8}, {1, 1}, {3, 7}, {5, 8}, {2, 33}, {37, 64}, {4, 257}, {35, 520}, {3, 1100}, {2, 2056}}};

/// Calls body(size, number of the case) for each of kSizes and `more`, aligned and not.
template <typename Body>
void for_each_size(Trial& trial, const std::vector<Size>& more, const Body& body) {
  std::vector<Size> sizes(kSizes.begin(), kSizes.end());
  sizes.insert(sizes.end(), more.begin(), more.end());
  for (const int64_t misalignment : {0, 3}) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      trial.begin(fmt::format("[{}, {}]", sizes[i].rows, sizes[i].width), misalignment);
      body(sizes[i], i + misalignment);
    }
  }
}

at::Tensor variable(const at::Tensor& tensor) {
  return tensor.defined() ? exact(tensor).requires_grad_() : tensor;
}

// A sum's error grows with the root of its terms, and so does the size of its partial sums.
double slack_of_sum(int64_t terms) { return Trial::kSlack * std::sqrt(terms + 1); }

void products(Trial& t) {
  const std::vector<std::array<int64_t, 3>> shapes{{0, 8, 8},   {4, 8, 0},    {1, 1, 1},
                                                   {7, 5, 3},   {1, 33, 9},   {9, 1, 17},
                                                   {24, 16, 8}, {67, 131, 45}};
  for (const auto& [m, n, k] : shapes) {
    for (int form = 0; form < 8; ++form) {
      t.begin(fmt::format("[{}, {}] @ [{}, {}] as form {}", m, k, k, n, form),
              form % 3 == 2 ? 1 : 0);
      // Where the activations are 16-bit, rows are padded as those of the logits are.
      const auto matrix = [&](int64_t rows, int64_t columns, at::ScalarType dtype) {
        const bool padded = t.activations != at::kFloat;
        return t.place(t.normal({rows, columns}), dtype, padded ? columns / 8 * 8 + 8 : 0);
      };
      const at::Tensor a = form % 2 == 0 ? matrix(m, k, t.working) : matrix(k, m, t.working).t();
      const at::Tensor b = form % 4 < 2 ? matrix(k, n, t.working) : matrix(n, k, t.working).t();
      const bool accumulate = form >= 4;
      const at::Tensor out = matrix(m, n, accumulate ? at::kFloat : t.activations);
      const at::Tensor product = exact(a).mm(exact(b));
      const at::Tensor truth = accumulate ? exact(out) + product : product;
      // A library may round a product, or a part of it, to the working precision.
      const double slack = slack_of_sum(k) + 4 * t.roundoff * std::sqrt(k);
      t.kernels.matmul(out, a, b, accumulate);
      t.expect("the product", out, truth, slack);

      if (accumulate || form % 2 == 1 || k == 0) continue;
      const at::Tensor bias = t.random({n}, t.working);
      const at::Tensor biased = t.blank({m, n}, t.activations);
      t.kernels.matmul_with_bias(biased, a, b, bias);
      t.expect("the product with a bias", biased, product + exact(bias), slack);
    }
  }
}

void column_sums(Trial& t) {
  for_each_size(t, {{300, 1100}, {8500, 8}}, [&](Size size, size_t) {
    const at::Tensor terms = t.random({size.rows, size.width}, t.activations);
    const at::Tensor sums = t.random({size.width}, at::kFloat);
    const at::Tensor truth = exact(sums) + exact(terms).sum(0);
    t.kernels.add_column_sums(sums, terms);
    t.expect("the sums", sums, truth, slack_of_sum(size.rows));
  });
}

void embedding(Trial& t) {
  constexpr int64_t kEntries = 6;
  constexpr double kScale = 1.7;
  for_each_size(t, {{200, 16}}, [&](Size size, size_t number) {
    const std::vector<int64_t> tokens = t.indices(size.rows, kEntries);
    const at::Tensor indices = t.place(at::tensor(tokens), at::kLong);
    const at::Tensor table = t.random({kEntries, size.width}, t.working);
    const at::Tensor x = t.random({size.rows, size.width}, at::kFloat);
    const bool accumulate = number % 2 == 0;
    const at::Tensor entries = kScale * exact(table).index_select(0, indices.cpu());
    const at::Tensor truth = accumulate ? exact(x) + entries : entries;
    t.kernels.look_up(x, table, indices, kScale, accumulate);
    t.expect("the rows", x, truth);

    std::vector<int64_t> order;
    const at::Tensor d_table = t.random({kEntries, size.width}, at::kFloat);
    const at::Tensor sums = exact(d_table);
    const at::Tensor terms = kScale * exact(x);
    for (int64_t token = 1; token < kEntries; ++token) {  // token 0 is left out, as padding is
      for (int64_t row = 0; row < size.rows; ++row) {
        if (tokens[row] != token) continue;
        order.push_back(row);
        sums[token].add_(terms[row]);
      }
    }
    t.kernels.add_rows(d_table, indices, t.place(at::tensor(order), at::kLong), x, kScale);
    t.expect("the table's gradient", d_table, sums, 4 * slack_of_sum(size.rows));
  });
}

at::Tensor true_norm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& bias,
                     const Norm& norm) {
  const at::Tensor centred = bias.defined() ? x - x.mean(-1, true) : x;
  const at::Tensor y =
      centred / (centred.square().mean(-1, true) + norm.eps).sqrt() * (gain + norm.gain_offset);
  return bias.defined() ? y + bias : y;
}

enum class NormPlace : uint8_t { first, after_branch, after_branch_in_place, post };

void one_norm(Trial& t, Size size, NormPlace place, bool centred) {
  const std::array shape{size.rows, size.width};
  const bool post = place == NormPlace::post;
  const at::ScalarType input_dtype = post ? t.activations : at::kFloat;
  const Norm norm{.input = t.place(t.normal(shape) + 0.5, input_dtype),
                  .statistics = t.blank({size.rows, 2}, at::kFloat),
                  .gain_w = t.random({size.width}, t.working),
                  .bias_w = centred ? t.random({size.width}, t.working) : at::Tensor(),
                  .gain_offset = centred ? 0.0 : 1.0,
                  .eps = 0.1};
  Residual terms;
  if (place == NormPlace::after_branch) terms.stream = t.random(shape, at::kFloat);
  if (place == NormPlace::after_branch_in_place) terms.stream = norm.input;
  if (terms.stream.defined()) terms.branch = t.random(shape, t.activations);
  const at::Tensor x =
      variable(terms.stream.defined() ? exact(terms.stream) + exact(terms.branch) : norm.input);
  const at::Tensor gain = variable(norm.gain_w);
  const at::Tensor bias = variable(norm.bias_w);
  const at::Tensor y = true_norm(x, gain, bias, norm);

  const at::Tensor out = t.blank(shape, post ? t.activations : t.working);
  t.kernels.norm(norm, terms, out);
  t.expect("the input", norm.input, x);
  t.expect("the output", out, y);

  const bool accumulate = terms.stream.defined();
  const bool copies = accumulate && t.activations != at::kFloat;
  const NormGradients d{.out = t.random(shape, t.activations),
                        .input = t.random(shape, input_dtype),
                        .accumulate = accumulate,
                        .input_w = copies ? t.blank(shape, t.working) : at::Tensor(),
                        .gain = t.random({size.width}, at::kFloat),
                        .bias = centred ? t.random({size.width}, at::kFloat) : at::Tensor()};
  y.backward(exact(d.out));
  const at::Tensor d_x = accumulate ? exact(d.input) + x.grad() : x.grad();
  const at::Tensor d_gain = exact(d.gain) + gain.grad();
  const at::Tensor d_bias = centred ? exact(d.bias) + bias.grad() : at::Tensor();
  t.kernels.norm_backward(norm, d);
  t.expect("the input's gradient", d.input, d_x);
  if (copies) t.expect("its rounded copy", d.input_w, d_x);
  t.expect("the gain's gradient", d.gain, d_gain, slack_of_sum(size.rows));
  if (centred) t.expect("the bias's gradient", d.bias, d_bias, slack_of_sum(size.rows));
}

void norms(Trial& t) {
  // More rows than a GPU has blocks; the widest that one holds, and one wider.
  for_each_size(t, {{3100, 8}, {2, 6144}, {2, 8192}, {2, 8200}}, [&](Size size, size_t number) {
    one_norm(t, size, static_cast<NormPlace>(number % 4), /*centred=*/true);
    one_norm(t, size, static_cast<NormPlace>((number + 2) % 4), /*centred=*/false);
  });
}

// Elements i and i + width / 2 of each head are the two parts of a complex number.
at::Tensor true_rotation(const at::Tensor& heads, const at::Tensor& cos_sin) {
  const int64_t pairs = cos_sin.size(1) / 2;
  const auto parts = heads.split_with_sizes({pairs, pairs, heads.size(2) - 2 * pairs}, 2);
  const auto angle = cos_sin.unsqueeze(1).chunk(2, 2);
  return at::cat({parts[0] * angle[0] - parts[1] * angle[1],
                  parts[0] * angle[1] + parts[1] * angle[0], parts[2]},
                 2);
}

void one_head_preparation(Trial& t, int64_t rows, HeadShape shape, int64_t rotary, bool normed,
                          bool in_place) {
  HeadSteps steps{.shape = shape};
  if (rotary > 0) steps.cos_sin = t.place(t.normal({rows, rotary}).sin(), at::kFloat);
  const at::Tensor qkv = t.random({rows, shape.qkv_width()}, t.activations);
  const at::Tensor x = variable(qkv);
  HeadViews y = shape.views_of(x);
  std::vector<at::Tensor> gains;
  std::vector<at::Tensor> d_gains;
  for (size_t i = 0; i < 2; ++i) {
    if (normed) {
      steps.norms.push_back({.input = t.blank(y[i].sizes(), t.activations),
                             .statistics = t.blank({rows, y[i].size(1), 2}, at::kFloat),
                             .gain_w = t.random({shape.head_dim}, t.working),
                             .gain_offset = 1,
                             .eps = 0.1});
      gains.push_back(variable(steps.norms[i].gain_w));
      d_gains.push_back(t.random({shape.head_dim}, at::kFloat));
      y[i] = true_norm(y[i], gains[i], {}, steps.norms[i]);
    }
    if (rotary > 0) y[i] = true_rotation(y[i], exact(steps.cos_sin));
  }
  const at::Tensor prepared = at::cat(y, 1).flatten(1);
  // Heads that no GPU kernel holds are rounded to the activations' dtype between the two steps.
  const double between = shape.head_dim > 480 && t.activations != at::kFloat ? 16 * t.roundoff : 0;
  t.kernels.prepare_heads(steps, qkv);
  t.expect("the heads", qkv, prepared, Trial::kSlack + between);

  const at::Tensor d_prepared = t.random(qkv.sizes(), t.activations);
  const at::Tensor d_qkv = in_place ? d_prepared : t.blank(qkv.sizes(), t.activations);
  prepared.backward(exact(d_prepared));
  for (size_t i = 0; i < gains.size(); ++i) gains[i] = exact(d_gains[i]) + gains[i].grad();
  t.kernels.prepare_heads_backward(steps, shape.views_of(d_prepared), d_qkv, d_gains);
  t.expect("their gradient", d_qkv, x.grad(), Trial::kSlack + between);
  for (size_t i = 0; i < gains.size(); ++i) {
    t.expect("a gain's gradient", d_gains[i], gains[i], slack_of_sum(rows * shape.heads) + between);
  }
}

void head_preparation(Trial& t) {
  struct Case {
    int64_t rows;
    HeadShape shape;
    int64_t rotary;
  };
  const std::vector<Case> cases{
      {0, {2, 1, 8}, 8},     {1, {1, 1, 2}, 2},      {5, {3, 3, 5}, 0},    {7, {4, 2, 12}, 6},
      {9, {6, 2, 16}, 16},   {33, {4, 1, 96}, 96},   {11, {2, 2, 88}, 48}, {3, {2, 1, 480}, 452},
      {2, {1, 1, 500}, 500}, {800, {2, 1, 272}, 272}};
  int number = 0;
  for (const auto& [rows, shape, rotary] : cases) {
    for (const bool normed : {true, false}) {
      for (const int64_t misalignment : {0, 1}) {
        if (rows > 100 && (!normed || misalignment > 0)) continue;  // more heads than blocks take
        t.begin(fmt::format("{} rows of {} + {} heads of {}, {} turning{}", rows, shape.heads,
                            shape.kv_heads, shape.head_dim, rotary, normed ? ", normed" : ""),
                misalignment);
        one_head_preparation(t, rows, shape, rotary, normed, /*in_place=*/++number % 3 == 0);
      }
    }
  }
}

at::Tensor true_attention(const at::Tensor& qkv, const Attention& attention,
                          const std::vector<int64_t>& bounds, const std::vector<int64_t>& shared) {
  const int64_t rows = qkv.size(0);
  const at::Tensor sees = at::zeros({rows, rows}, at::kBool);
  auto pairs = sees.accessor<bool, 2>();
  std::vector<int64_t> path;
  for (size_t i = 1; i < bounds.size(); ++i) {
    path.resize(shared.empty() ? 0 : shared[i - 1]);
    for (int64_t row = bounds[i - 1]; row < bounds[i]; ++row) {
      path.push_back(row);
      for (const int64_t key : std::span(path).last(std::min(attention.window, std::ssize(path))))
        pairs[row][key] = true;
    }
  }
  HeadViews heads = attention.shape.views_of(qkv);
  for (at::Tensor& x : heads) {  // [heads, rows, head_dim]
    x = x.repeat_interleave(attention.shape.heads / x.size(1), 1).transpose(0, 1);
  }
  const at::Tensor scores = heads[0].matmul(heads[1].mT()) * attention.scale;
  return scores.masked_fill(~sees, -INFINITY)
      .softmax(2)
      .matmul(heads[2])
      .transpose(0, 1)
      .flatten(1);
}

void attention(Trial& t) {
  struct Case {
    HeadShape shape;
    std::vector<int64_t> bounds;
    int64_t window = INT64_MAX;
    std::vector<int64_t> shared;
  };
  const std::vector<Case> cases{
      {{2, 1, 8}, {0}},
      {{4, 2, 8}, {0, 1, 2, 3}},
      {{3, 3, 5}, {0, 7, 8, 20}},
      {{2, 1, 12}, {0, 9, 30}, 4},
      {{6, 2, 16}, {0, 33, 34, 100}},
      {{2, 2, 64}, {0, 150, 161}, 37},
      {{2, 1, 200}, {0, 18}},
      {{2, 1, 256}, {0, 5, 40}, 1},
      // Trees: deep, with a document twice; windowed; in several groups.
      {{4, 2, 8}, {0, 9, 12, 12, 14, 19, 20}, INT64_MAX, {0, 9, 12, 10, 2, 0}},
      {{2, 1, 16}, {0, 100, 160, 165}, 37, {0, 70, 129}},
      {{2, 2, 12}, {0, 20, 21, 22, 23, 24, 26, 27}, INT64_MAX, {0, 19, 19, 20, 18, 18, 19}}};
  for (const auto& [shape, bounds, window, shared] : cases) {
    for (const int64_t misalignment : {0, 1}) {
      const int64_t rows = bounds.back();
      t.begin(fmt::format("{} rows with heads of {}", rows, shape.head_dim));
      const std::vector<Branch> branches = branches_of(bounds, shared);
      std::vector<PathGroup> groups = path_groups(branches);
      for (PathGroup& group : groups) {
        for (at::Tensor* each :
             {&group.query_bounds, &group.key_bounds, &group.key_rows, &group.key_order}) {
          if (each->defined()) *each = t.place(*each, each->scalar_type());
        }
      }
      t.begin(fmt::format("{} rows with heads of {}", rows, shape.head_dim), misalignment);
      // Values that the working precision holds, so that a kernel's rounding of them changes none.
      const auto rounded = [&](int64_t width) {
        return t.place(t.normal({rows, width}).to(t.working), t.activations);
      };
      Attention attention{.shape = shape,
                          .scale = 0.8 / std::sqrt(shape.head_dim),
                          .window = window,
                          .branches = branches,
                          .groups = groups,
                          .working = t.working,
                          .qkv = rounded(shape.qkv_width()),
                          .output = t.blank({rows, shape.query_width()}, t.activations),
                          .log_sums = t.blank({shape.heads, rows}, at::kFloat)};
      const at::Tensor qkv = variable(attention.qkv);
      const at::Tensor output = true_attention(qkv, attention, bounds, shared);
      // Fused kernels round the probabilities and the output, and the gradients of both.
      const double slack = Trial::kSlack + 4 * t.roundoff;
      t.kernels.attend(attention);
      t.expect("the output", attention.output, output, slack);

      const at::Tensor d_output = rounded(shape.query_width());
      output.backward(exact(d_output));
      const HeadViews d_heads =
          t.kernels.attend_backward(attention, d_output, t.blank(qkv.sizes(), t.activations));
      t.expect("the gradient", at::cat(d_heads, 1).flatten(1), qkv.grad(), 3 * slack);
    }
  }
}

void activations(Trial& t) {
  for_each_size(t, {}, [&](Size size, size_t) {
    for (const Activation kind : {Activation::silu, Activation::gelu_tanh}) {
      for (const int64_t parts : {1, 2}) {
        // Some lie so far out that an exponential overflows.
        const at::Tensor values = t.normal({size.rows, parts * size.width});
        const at::Tensor input = t.place(values + 100 * values.div(2.5).trunc(), t.activations);
        const at::Tensor x = variable(input);
        const at::Tensor gate = x.narrow(1, 0, size.width);
        at::Tensor y = kind == Activation::silu ? at::silu(gate) : at::gelu(gate, "tanh");
        if (parts == 2) y = y * x.narrow(1, size.width, size.width);
        const double slack = parts == 2 ? 30 * Trial::kSlack : Trial::kSlack;

        const at::Tensor out = t.blank(y.sizes(), t.working);
        t.kernels.activate(kind, input, out);
        t.expect("the output", out, y, slack);
        const at::Tensor d_out = t.random(y.sizes(), t.activations);
        const at::Tensor d_input = t.blank(x.sizes(), t.working);
        y.backward(exact(d_out));
        t.kernels.activate_backward(kind, input, d_out, d_input);
        t.expect("the gradient", d_input, x.grad(), slack);
      }
    }
  });
}

void cross_entropy(Trial& t) {
  for_each_size(t, {{2, 33001}}, [&](Size size, size_t number) {
    const ObjectiveSpec objective{.label_smoothing = number % 2 == 0 ? 0.1 : 0,
                                  .z_loss = number % 3 == 0 ? 0.01 : 0};
    const std::array shape{size.rows, size.width};
    const int64_t stride = t.activations == at::kFloat ? 0 : size.width / 8 * 8 + 8;
    // Far from zero, where exp would overflow unless the largest is taken off.
    const at::Tensor logits = t.place(2 * t.normal(shape) + 90, t.activations, stride);
    std::vector<int64_t> ids = t.indices(size.rows, size.width);
    if (size.rows > 1) {
      ids[0] = 0;
      ids[1] = size.width - 1;
    }
    const at::Tensor targets = t.place(at::tensor(ids), at::kLong);
    const at::Tensor weights = t.random({size.rows}, at::kFloat);

    const at::Tensor x = variable(logits);
    const at::Tensor log_p = x.log_softmax(1);
    const at::Tensor of_targets = log_p.gather(1, targets.cpu().unsqueeze(1)).squeeze(1);
    const at::Tensor truth = -(1 - objective.label_smoothing) * of_targets -
                             objective.label_smoothing * log_p.mean(1) +
                             objective.z_loss * x.logsumexp(1).square();
    truth.backward(exact(weights));

    const at::Tensor losses = t.blank({size.rows}, at::kFloat);
    const at::Tensor d_logits = t.working == t.activations ? logits : t.blank(shape, t.working);
    t.kernels.loss(objective, logits, {targets, weights}, losses, d_logits);
    t.expect("the losses", losses, truth);
    t.expect("the gradient", d_logits, x.grad(), Trial::kSlack / std::sqrt(size.width));
  });
}

// Each sign of the advantage meets ratios below, within and above the bounds, and none at all.
void policy_gradient(Trial& t) {
  for_each_size(t, {{15, 40}}, [&](Size size, size_t) {
    const ObjectiveSpec objective{
        .loss = Loss::policy_gradient, .epsilon = 0.2, .epsilon_high = 0.3};
    const std::array shape{size.rows, size.width};
    const int64_t stride = t.activations == at::kFloat ? 0 : size.width / 8 * 8 + 8;
    const at::Tensor logits = t.place(2 * t.normal(shape), t.activations, stride);
    const at::Tensor ids = at::tensor(t.indices(size.rows, size.width));
    const at::Tensor weights = t.random({size.rows}, at::kFloat);
    const at::Tensor x = variable(logits);
    const at::Tensor log_p = x.log_softmax(1).gather(1, ids.unsqueeze(1)).squeeze(1);

    const auto in_turn = [&](const std::vector<double>& values) {
      return at::tensor(values).repeat({size.rows}).narrow(0, 0, size.rows);
    };
    const at::Tensor advantage = in_turn({1.5, -0.5, 0});
    const at::Tensor old =
        (log_p.detach() - in_turn({0.75, 0.9, 1.25, 1.35, NAN}).log()).to(at::kFloat);
    const at::Tensor ratio = (log_p - log_p.detach().where(old.isnan(), old)).exp();
    const at::Tensor truth = -(ratio * advantage).minimum(ratio.clamp(0.8, 1.3) * advantage);
    truth.backward(exact(weights));

    const at::Tensor rollouts = at::stack({advantage.to(at::kFloat), old}, 1);
    const at::Tensor losses = t.blank({size.rows}, at::kFloat);
    const at::Tensor d_logits = t.working == t.activations ? logits : t.blank(shape, t.working);
    t.kernels.loss(objective, logits,
                   {t.place(ids, at::kLong), weights,
                    t.place(rollouts.flatten(), at::kFloat).view({size.rows, 2})},
                   losses, d_logits);
    t.expect("the losses", losses, truth);
    t.expect("the gradient", d_logits, x.grad());
  });
}

}  // namespace

const std::map<std::string, void (*)(Trial&)>& conformance_operations() {
  static const std::map<std::string, void (*)(Trial&)> operations{
      {"products", products},
      {"column sums", column_sums},
      {"embedding", embedding},
      {"norms", norms},
      {"heads", head_preparation},
      {"attention", attention},
      {"activations", activations},
      {"cross entropy", cross_entropy},
      {"policy gradient", policy_gradient},
      {"optimizer", optimizer_step}};
  return operations;
}

}  // namespace twinstep::testing
