#pragma once

// What the tests share.

#include "harness/io/errors.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/spec/comparison.h"
#include "harness/spec/trainer.h"
#include "harness/spec/training_spec.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

namespace twinstep::testing {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

class DocumentList final : public Corpus {
 public:
  explicit DocumentList(std::vector<Document> documents) : documents_(std::move(documents)) {}
  int64_t size() const override { return std::ssize(documents_); }
  Document document(int64_t index) const override { return documents_.at(index); }

 private:
  std::vector<Document> documents_;
};

/// An integer in [low, high].
int64_t pick(std::mt19937_64& random, int64_t low, int64_t high);

/// The `model_type` of every family that can be trained.
std::vector<std::string> trained_families();

/// Small, with sizes that are multiples of no vector length, and with the family's optional
/// features on. `changes` is a JSON object of further keys.
ModelSpec small_model(const std::string& family, const std::string& changes = "{}");

/// Three steps of that model, with decay, clipping and several micro-batches a step.
TrainingSpec small_training(const std::string& family, Precision precision = Precision::fp32);

/// Of 1 to `max_length` tokens, with a third of the labels masked.
std::vector<Document> random_documents(int64_t count, int64_t max_length, int64_t vocab_size,
                                       uint64_t seed = 1);

/// Every tensor is random, gains and biases too, so that none of them can be ignored unnoticed.
TensorMap random_weights(const ModelSpec& model, uint64_t seed = 1);

/// A line for each comparison that fails. Empty if all pass.
std::string failures(const Comparisons& comparisons);

/// A folder to write a test's files in.
class Scratch : public TemporaryFolder {
 public:
  Path write(const std::string& name, std::string_view contents) const;
};

/// The folder of outside data: $TWINSTEP_SHARED, or ../shared beside the checkout.
Path shared_folder();

#define TWINSTEP_NEEDS_SHARED()                                     \
  if (!std::filesystem::exists(twinstep::testing::shared_folder())) \
  GTEST_SKIP() << "there is no " << twinstep::testing::shared_folder()

/// The message of the InputError that `action` throws.
std::string input_error(const std::function<void()>& action);

}  // namespace twinstep::testing
