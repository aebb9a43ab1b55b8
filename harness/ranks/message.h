#pragma once

#include "harness/io/json.h"
#include "harness/io/process/descriptor.h"
#include "harness/io/tensor_map.h"

#include <chrono>
#include <span>

namespace twinstep {

/// How often a rank shows that it lives.
inline constexpr auto kHeartbeatInterval = std::chrono::milliseconds(250);

/// A command to a rank, or its reply.
struct Message {
  Json body = Json::object();
  TensorMap tensors;
};

/// The other end is gone, or has not moved for too long.
class WireClosed : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A connection between two processes of this program. Each read matches one write in size.
class Wire {
 public:
  virtual ~Wire() = default;

  void send(const Message& message);
  Message receive();

 private:
  virtual void write(std::span<const char> bytes) = 0;
  virtual void read(std::span<char> bytes) = 0;
};

/// Owns a connected socket.
class SocketWire final : public Wire {
 public:
  explicit SocketWire(Descriptor socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.get(); }

 private:
  void write(std::span<const char> bytes) override;
  void read(std::span<char> bytes) override;

  Descriptor socket_;
};

/// Sends every rank the same command, and returns their replies by rank. If a rank fails, it throws
/// what that rank threw, or a RankFailure that names it.
class Ranks {
 public:
  virtual ~Ranks() = default;
  virtual int size() const = 0;
  virtual std::vector<Message> call(const Message& command) = 0;
};

/// A reply that carries an exception.
Message error_reply(const std::exception& error);
bool is_error(const Message& reply);
/// Rethrows an InputError or a RunError, which certainly began on that rank. It ignores a library's
/// error, since a collective also fails when another rank dies.
void throw_if_own_error(const Message& reply);

}  // namespace twinstep
