#pragma once

#include <sys/stat.h>

#include <fstream>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace twinstep {

/// A file or folder as a protected command sees it. One of the user's is named by its real path,
/// even after the command has changed or moved it. One that the command made is named by its path
/// in the layer. Neither has a symbolic link on the way.
using Node = std::string;

std::string joined(const std::string& folder, const std::string& name);
bool is_within(const std::string& path, const std::string& folder);

/// Holds all that a command has changed, while the originals stay as they are.
///
/// A changed original has a *copy*. The copy of a folder starts empty, and gets a *placeholder* for
/// an entry of the original once that is listed, moved or removed. A placeholder is an empty file
/// or folder that stands for an original. So the kernel does the listing, moving and removing, and
/// rotating a checkpoint copies none of its bytes.
///
/// The layer is whole on disk at all times, and a later command can go on from it.
/// Failures of the file system are thrown as std::system_error.
class Layer {
 public:
  /// Copies from /dev/shm go to `in_memory`, since drivers cannot pin the pages of a disk's file.
  Layer(std::string on_disk, std::string in_memory);

  struct Entry {
    Node node;
    mode_t type = 0;       // S_IFREG and so on; 0 if there is none
    int error = 0;         // why there is none
    bool changed = false;  // the real folder has something else under this name
  };
  Entry find(const Node& folder, const std::string& name) const;

  bool holds(const std::string& path) const;
  /// Where its contents are now.
  std::string storage_of(const Node& node) const;
  /// The inverse of `storage_of`.
  Node node_at(const std::string& storage) const;
  /// The path that the command knows it by.
  std::string path_of(const Node& node) const;

  /// Its storage, after copying it if it is an original.
  std::string copy(const Node& node, bool with_bytes = true);
  /// The path in the layer at which this entry can be made, moved or removed.
  std::string take_entry(const Node& folder, const std::string& name);
  /// The folder's storage, with all its entries in it.
  std::string listing_of(const Node& folder);
  /// A short path to a folder of the layer, for sockets, whose paths have at most 107 bytes.
  std::string shortcut_to(const std::string& storage);

 private:
  std::string copy_path(size_t number) const;
  void record(char kind, const Node& original);
  void remember(char kind, const Node& original);
  void add_placeholder(const Node& original, const std::string& path);

  std::string on_disk_;
  std::string in_memory_;
  std::ofstream journal_;
  std::vector<Node> originals_;  // by the numbers that copies and placeholders have
  std::unordered_map<Node, size_t> copies_;
  std::unordered_set<Node> taken_;  // their entries in the real folders no longer count
};

}  // namespace twinstep
