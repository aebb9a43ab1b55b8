#pragma once

// Precompiled once for every target. Sources still include what they use. nlohmann/json is left
// out: its inline functions would be instantiated in every file.

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <ranges>
