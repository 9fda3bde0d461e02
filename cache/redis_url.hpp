#pragma once

#include <string>
#include <string_view>

namespace fusejit {

/// redis[s]://[[user][:password]@]host[:port][/database]
struct RedisUrl {
  /// Its errors repeat no part of the text: in a mistyped URL, any part may be the password.
  static RedisUrl parse(std::string_view text);

  /// Without the user and the password.
  std::string name() const;

  std::string user, password, host;
  int port = 6379;
  int database = 0;
  bool uses_tls = false;
};

}  // namespace fusejit
