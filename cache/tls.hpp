/// TLS by the machine's own OpenSSL 3, which is opened on first need.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "cache/tcp.hpp"

namespace fusejit {

/// The certificate authorities that a client trusts. Failures are ErrorKind::io.
class TlsClient {
 public:
  /// Those in a PEM file, or the system's if the path is empty.
  explicit TlsClient(const std::filesystem::path& ca_file);

  /// Shakes hands over `plain`. Throws unless the server's certificate comes from one of the
  /// authorities, is in date, and is for `host`, which is a name or an address.
  std::unique_ptr<Channel> secure(std::unique_ptr<Channel> plain, const std::string& host,
                                  Deadline deadline) const;

 private:
  std::shared_ptr<void> context_;  ///< An SSL_CTX.
};

}  // namespace fusejit
