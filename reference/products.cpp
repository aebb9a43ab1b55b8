// LibTorch multiplies with MKL, which on AMD's processors leaves up to half of their speed unused.
// There the reference takes OpenBLAS, which our trainer never calls.

#include "reference/products.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <sys/resource.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <span>

namespace twinstep::reference {
namespace {

constexpr int64_t kLeastMultiplyAdds = 1 << 20;  // below it, the call costs more than it gains
// Of the CBLAS interface, and of openblas_get_parallel.
constexpr int kRowMajor = 101;
constexpr int kAsItIs = 111;
constexpr int kTransposed = 112;
constexpr int kOnOpenMp = 2;

template <typename T>
using Gemm = void(int, int, int, int, int, int, T, const T*, int, const T*, int, T, T*, int);

struct OpenBlas {
  Gemm<float>* sgemm;
  Gemm<double>* dgemm;
};

// OpenBLAS maps large buffers, and ends the process with exit code 1 if it cannot.
bool may_map_freely() {
  return std::ranges::all_of(std::array{RLIMIT_AS, RLIMIT_DATA}, [](auto resource) {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
  });
}

// It is not linked, since MKL's functions have the same names. A build with threads of its own
// would compete with LibTorch's for the cores.
const std::optional<OpenBlas>& openblas() {
  static const auto loaded = []() -> std::optional<OpenBlas> {
    if (!__builtin_cpu_is("amd") || !may_map_freely()) return std::nullopt;
    void* library = dlopen("libopenblas.so.0", RTLD_NOW);
    if (library == nullptr) return std::nullopt;
    if (reinterpret_cast<int (*)()>(dlsym(library, "openblas_get_parallel"))() != kOnOpenMp)
      return std::nullopt;
    return OpenBlas{reinterpret_cast<Gemm<float>*>(dlsym(library, "cblas_sgemm")),
                    reinterpret_cast<Gemm<double>*>(dlsym(library, "cblas_dgemm"))};
  }();
  return loaded;
}

bool has_whole_rows(const at::Tensor& x) { return x.stride(-1) == 1 && x.stride(-2) >= x.size(-1); }

template <typename T>
void gemm(Gemm<T>* call, const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  const auto form = [](const at::Tensor& x) { return has_whole_rows(x) ? kAsItIs : kTransposed; };
  const auto stride = [](const at::Tensor& x) {
    return static_cast<int>(x.stride(has_whole_rows(x) ? 0 : 1));
  };
  call(kRowMajor, form(a), form(b), static_cast<int>(a.size(0)), static_cast<int>(b.size(1)),
       static_cast<int>(a.size(1)), 1, a.const_data_ptr<T>(), stride(a), b.const_data_ptr<T>(),
       stride(b), 0, c.data_ptr<T>(), stride(c));
}

at::Tensor on_openblas(const OpenBlas& library, const at::Tensor& left, const at::Tensor& right) {
  const auto readable = [](const at::Tensor& x) {  // [stack, rows, columns]
    const at::Tensor stack = x.dim() == 2 ? x.unsqueeze(0) : x;
    return has_whole_rows(x) || has_whole_rows(x.mT()) ? stack
                                                       : stack.clone(at::MemoryFormat::Contiguous);
  };
  const at::Tensor a = readable(left);
  const at::Tensor b = readable(right);
  std::vector<int64_t> shape = left.sizes().vec();
  shape.back() = b.size(2);
  at::Tensor result = a.new_empty(shape);
  const at::Tensor c = readable(result);
  // Each thread gets products of its own. OpenBLAS's way of sharing one has them spin for each
  // other, which is slow on a busy machine.
  const int64_t cuts = a.size(0) % at::get_num_threads() == 0 ? 1 : at::get_num_threads();
  const int longer = c.size(1) >= c.size(2) ? 0 : 1;
  std::vector<std::array<at::Tensor, 3>> products;
  for (int64_t i = 0; i < a.size(0); ++i) {
    const auto parts = (longer == 0 ? a : b)[i].chunk(cuts, longer);
    const auto results = c[i].chunk(cuts, longer);
    for (size_t j = 0; j < parts.size(); ++j)
      products.push_back(
          {longer == 0 ? parts[j] : a[i], longer == 0 ? b[i] : parts[j], results[j]});
  }
  at::parallel_for(0, std::ssize(products), 1, [&](int64_t begin, int64_t end) {
    for (const auto& [x, y, z] : std::span(products).subspan(begin, end - begin))
      x.dtype() == at::kFloat ? gemm(library.sgemm, x, y, z) : gemm(library.dgemm, x, y, z);
  });
  return result;
}

struct OpenBlasProduct : torch::autograd::Function<OpenBlasProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& a,
                            const at::Tensor& b) {
    context->save_for_backward({a, b});
    return on_openblas(openblas().value_or(OpenBlas{}), a, b);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list d) {
    const auto saved = context->get_saved_variables();
    const at::Tensor& a = saved[0];
    const at::Tensor& b = saved[1];
    // The gradient of a transposed weight is laid out as the weight is, which saves a copy.
    return {matrix_product(d[0], b.mT()),
            has_whole_rows(b) ? matrix_product(a.mT(), d[0]) : matrix_product(d[0].mT(), a).mT()};
  }
};

}  // namespace

at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b) {
  const bool is_wide = a.dtype() == at::kFloat || a.dtype() == at::kDouble;
  const bool is_large = a.size(-2) * a.size(-1) * b.size(-1) >= kLeastMultiplyAdds;
  const bool suits = a.is_cpu() && is_wide && is_large && a.dim() == b.dim();
  return suits && openblas() ? OpenBlasProduct::apply(a, b) : a.matmul(b);
}

std::string product_library() { return openblas() ? "openblas" : "libtorch"; }

}  // namespace twinstep::reference
