#pragma once

#include "harness/io/process/descriptor.h"
#include "harness/io/process/protection/layer.h"

#include <cstdint>
#include <optional>
#include <set>

namespace twinstep {

/// Where a protected command's writes go. No path has a symbolic link in it.
struct ProtectionSpec {
  std::string layer_on_disk;
  std::string layer_in_memory;
  std::vector<std::string> writable;  // files and folders in which its writes stand
};

/// What a system call does with one of its paths.
enum class Use : uint8_t {
  read,     // stat, exec, connect
  enter,    // chdir
  open,     // its flags say the rest
  change,   // chmod, truncate, the source of a hard link
  create,   // mkdir, bind, the new name of a link
  move,     // unlink, either side of an exchange, the source of a rename
  replace,  // rmdir, the target of a rename: a folder there must be empty
};

/// What becomes of that path. With neither a path nor an error, the kernel takes it as it is.
struct Redirection {
  std::optional<std::string> path;
  std::optional<int> error;  // the call is not made, and gives this; 0 is success
  bool stands = false;       // it is in a writable place
};

/// The file system as a protected command sees it: the real one, under the changes in a layer.
class View {
 public:
  explicit View(const ProtectionSpec& spec);

  /// Where a path leads.
  struct Lookup {
    pid_t thread = 0;
    Node folder;
    std::string name;  // in that folder; empty if the path ends in . or .., or is the root
    Layer::Entry entry;
    bool has_folder = true;  // if not, the path failed before its last name
    bool diverted = false;   // the kernel would not get there by itself
    bool ends_in_slash = false;
    bool climbs = false;  // the path is ".." alone
  };
  /// `start` is the folder of a relative path, as the kernel names it. `follows` is for a symbolic
  /// link at the end.
  Lookup look_up(pid_t thread, const std::string& start, const std::string& path,
                 bool follows) const;
  /// Prepares the layer for that use. Throws std::system_error.
  Redirection redirect(const Lookup& found, Use use, int open_flags);

  /// Whether it is one of the user's files, which nothing may change.
  bool protects(const Node& node) const;
  Layer& layer() { return layer_; }

  struct Writable {
    std::string path;
    Descriptor descriptor;
  };
  /// With the layer's own folders.
  const std::vector<Writable>& writable() const { return writable_; }

 private:
  Node parent_of(const Node& node) const;
  Redirection to_read(const Lookup& found, std::string storage) const;
  Redirection to_open(const Lookup& found, int flags);
  Redirection to_list(const Lookup& found);
  Redirection to_change(const Lookup& found);
  Redirection to_entry(const Lookup& found, Use use);

  Layer layer_;
  std::vector<Writable> writable_;
  std::set<std::pair<pid_t, Node>> seen_as_originals_;  // folders, by the threads that opened them
};

}  // namespace twinstep
