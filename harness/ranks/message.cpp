#include "harness/ranks/message.h"

#include "harness/io/errors.h"
#include "harness/io/paging.h"
#include "harness/io/safetensors.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace twinstep {
namespace {

template <typename Bytes, typename Transfer>
void transfer_all(Bytes bytes, const Transfer& transfer) {
  while (!bytes.empty()) {
    const ssize_t moved = transfer(bytes);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) throw WireClosed(moved == 0 ? "the connection closed" : std::strerror(errno));
    bytes = bytes.subspan(moved);
  }
}

}  // namespace

// The header's size, the header, then each tensor's memory. The header is CBOR, which keeps every
// double and every byte of a path as it is.
void Wire::send(const Message& message) {
  Json header{{"body", message.body}, {"tensors", Json::array()}};
  for (const auto& [name, tensor] : message.tensors) {
    header["tensors"].push_back(
        {name, static_cast<int>(tensor.scalar_type()), tensor.sizes().vec()});
  }
  std::string bytes;
  Json::to_cbor(header, bytes);
  const uint64_t size = bytes.size();
  write({reinterpret_cast<const char*>(&size), sizeof size});
  write(bytes);
  for (const auto& [name, tensor] : message.tensors) write(bytes_of(tensor.contiguous()));
}

Message Wire::receive() {
  uint64_t size = 0;
  read({reinterpret_cast<char*>(&size), sizeof size});
  std::string bytes(size, '\0');
  read(bytes);
  Json header = Json::from_cbor(bytes);
  Message message{.body = std::move(header["body"])};
  for (const Json& entry : header["tensors"]) {
    const auto dtype = static_cast<at::ScalarType>(entry[1].get<int>());
    const at::Tensor tensor = lasting_empty(entry[2].get<std::vector<int64_t>>(), dtype);
    read({static_cast<char*>(tensor.data_ptr()), tensor.nbytes()});
    message.tensors[entry[0]] = tensor;
  }
  return message;
}

void SocketWire::write(std::span<const char> bytes) {
  transfer_all(bytes, [&](auto rest) {
    return ::send(descriptor(), rest.data(), rest.size(), MSG_NOSIGNAL);
  });
}

void SocketWire::read(std::span<char> bytes) {
  transfer_all(bytes, [&](auto rest) { return recv(descriptor(), rest.data(), rest.size(), 0); });
}

Message error_reply(const std::exception& error) {
  return {{{"error", message_of(error)},
           {"bad_input", dynamic_cast<const InputError*>(&error) != nullptr},
           {"own", dynamic_cast<const RunError*>(&error) != nullptr}}};
}

bool is_error(const Message& reply) { return reply.body.contains("error"); }

void throw_if_own_error(const Message& reply) {
  if (!is_error(reply)) return;
  const auto message = reply.body["error"].get<std::string>();
  if (reply.body["bad_input"] == true) throw InputError("{}", message);
  if (reply.body["own"] == true) throw RunError("{}", message);
}

}  // namespace twinstep
