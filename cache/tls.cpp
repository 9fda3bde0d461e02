#include "cache/tls.hpp"

#include <vector>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "support/process.hpp"
#include "support/shared_library.hpp"

namespace fusejit {
namespace {

struct OpenSsl {
  static const OpenSsl& get() {
    static const OpenSsl& loaded = *new OpenSsl;
    return loaded;
  }

  /// Why this thread's last call failed. It leaves no error behind for the process's other users.
  std::string problem() const {
    const char* reason = reason_of(next_error());
    clear_errors();
    return reason != nullptr ? reason : "a system call failed";
  }

  void check(bool succeeded) const {
    if (!succeeded) fail(ErrorKind::io, "TLS failed: {}", problem());
  }

  const SharedLibrary library{"libssl.so.3", ErrorKind::io, "rediss:// needs OpenSSL 3"};
  FUSEJIT_IMPORT(next_error, ERR_get_error);
  FUSEJIT_IMPORT(reason_of, ERR_reason_error_string);
  FUSEJIT_IMPORT(clear_errors, ERR_clear_error);
  FUSEJIT_IMPORT(client_method, TLS_client_method);
  FUSEJIT_IMPORT(new_context, SSL_CTX_new);
  FUSEJIT_IMPORT(free_context, SSL_CTX_free);
  FUSEJIT_IMPORT(trust_file, SSL_CTX_load_verify_file);
  FUSEJIT_IMPORT(trust_system, SSL_CTX_set_default_verify_paths);
  FUSEJIT_IMPORT(new_session, SSL_new);
  FUSEJIT_IMPORT(free_session, SSL_free);
  FUSEJIT_IMPORT(control, SSL_ctrl);
  FUSEJIT_IMPORT(set_verify, SSL_set_verify);
  FUSEJIT_IMPORT(checks_of, SSL_get0_param);
  FUSEJIT_IMPORT(expect_address, X509_VERIFY_PARAM_set1_ip_asc);
  FUSEJIT_IMPORT(expect_name, X509_VERIFY_PARAM_set1_host);
  FUSEJIT_IMPORT(verdict, SSL_get_verify_result);
  FUSEJIT_IMPORT(describe_verdict, X509_verify_cert_error_string);
  FUSEJIT_IMPORT(memory_method, BIO_s_mem);
  FUSEJIT_IMPORT(new_queue, BIO_new);
  FUSEJIT_IMPORT(set_queues, SSL_set_bio);
  FUSEJIT_IMPORT(enqueue, BIO_write);
  FUSEJIT_IMPORT(dequeue, BIO_read);
  FUSEJIT_IMPORT(shake_hands, SSL_connect);
  FUSEJIT_IMPORT(read, SSL_read_ex);
  FUSEJIT_IMPORT(write, SSL_write_ex);
  FUSEJIT_IMPORT(state_after, SSL_get_error);
};

std::shared_ptr<void> context_trusting(const std::filesystem::path& ca_file) {
  const ExitBarrier no_exit;
  const OpenSsl& ssl = OpenSsl::get();
  const std::shared_ptr<SSL_CTX> context(ssl.new_context(ssl.client_method()), ssl.free_context);
  ssl.check(context != nullptr);
  if (ca_file.empty()) {
    ssl.check(ssl.trust_system(context.get()) == 1);
  } else if (ssl.trust_file(context.get(), ca_file.c_str()) != 1) {
    fail(ErrorKind::io, "cannot read PEM certificates from {}: {}", ca_file.string(),
         ssl.problem());
  }
  return context;
}

/// OpenSSL sees only two queues in memory, so the plain channel's promises hold for this one.
class TlsChannel : public Channel {
 public:
  TlsChannel(std::unique_ptr<Channel> plain, SSL_CTX* context, std::string host, Deadline deadline)
      : plain_(std::move(plain)) {
    start(context, std::move(host));
    run([&] { return ssl_.shake_hands(session_.get()); }, deadline);
  }

  void send(std::string_view bytes, Deadline deadline) override {
    std::size_t count = 0;
    run([&] { return ssl_.write(session_.get(), bytes.data(), bytes.size(), &count); }, deadline);
  }

  std::string_view receive(std::span<char> buffer, Deadline deadline) override {
    std::size_t count = 0;
    run([&] { return ssl_.read(session_.get(), buffer.data(), buffer.size(), &count); }, deadline);
    return {buffer.data(), count};
  }

 private:
  void start(SSL_CTX* context, std::string host) {
    const ExitBarrier no_exit;
    session_.reset(ssl_.new_session(context));
    ssl_.check(session_ != nullptr);
    SSL* session = session_.get();
    incoming_ = ssl_.new_queue(ssl_.memory_method());
    outgoing_ = ssl_.new_queue(ssl_.memory_method());
    ssl_.set_queues(session, incoming_, outgoing_);
    ssl_.check(incoming_ != nullptr && outgoing_ != nullptr);

    if (ssl_.control(session, SSL_CTRL_GET_MIN_PROTO_VERSION, 0, nullptr) < TLS1_2_VERSION)
      ssl_.check(ssl_.control(session, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_2_VERSION, nullptr) ==
                 1);
    ssl_.set_verify(session, SSL_VERIFY_PEER, nullptr);
    if (ssl_.expect_address(ssl_.checks_of(session), host.c_str()) == 1) return;
    if (host.size() > 1 && host.ends_with('.')) host.pop_back();  // Certificates leave it out.
    ssl_.check(ssl_.expect_name(ssl_.checks_of(session), host.data(), host.size()) == 1);
    ssl_.check(ssl_.control(session, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
                            host.data()) == 1);
  }

  /// Calls `step` until it is done, and carries the bytes that it makes and needs.
  template <class Step>
  void run(Step step, Deadline deadline) {
    while (true) {
      const bool is_done = attempt(step);
      for (int size = 0; (size = ssl_.dequeue(outgoing_, buffer_.data(), buffer_size)) > 0;)
        plain_->send({buffer_.data(), static_cast<std::size_t>(size)}, deadline);
      if (is_done) return;
      const std::string_view bytes = plain_->receive(buffer_, deadline);
      ssl_.check(ssl_.enqueue(incoming_, bytes.data(), static_cast<int>(bytes.size())) > 0);
    }
  }

  /// False if it needs more from the server.
  template <class Step>
  bool attempt(Step step) const {
    const ExitBarrier no_exit;
    ssl_.clear_errors();
    const int state = ssl_.state_after(session_.get(), step());
    if (state == SSL_ERROR_ZERO_RETURN) fail(ErrorKind::io, "it closed the connection");
    if (const long verdict = ssl_.verdict(session_.get()); verdict != X509_V_OK) {
      ssl_.clear_errors();
      fail(ErrorKind::io, "its certificate is not accepted: {}", ssl_.describe_verdict(verdict));
    }
    ssl_.check(state == SSL_ERROR_NONE || state == SSL_ERROR_WANT_READ);
    return state == SSL_ERROR_NONE;
  }

  static constexpr int buffer_size = 64 << 10;

  const OpenSsl& ssl_ = OpenSsl::get();
  std::unique_ptr<Channel> plain_;
  std::unique_ptr<SSL, void (*)(SSL*)> session_{nullptr, ssl_.free_session};
  BIO *incoming_ = nullptr, *outgoing_ = nullptr;  // The session owns them.
  std::vector<char> buffer_ = std::vector<char>(buffer_size);
};

/// Reading the system's authorities is slow, so it is done once.
const std::shared_ptr<void>& system_context() {
  static const auto& context = *new std::shared_ptr<void>(context_trusting({}));
  return context;
}

}  // namespace

TlsClient::TlsClient(const std::filesystem::path& ca_file)
    : context_(ca_file.empty() ? system_context() : context_trusting(ca_file)) {}

std::unique_ptr<Channel> TlsClient::secure(std::unique_ptr<Channel> plain, const std::string& host,
                                           Deadline deadline) const {
  return std::make_unique<TlsChannel>(std::move(plain), static_cast<SSL_CTX*>(context_.get()), host,
                                      deadline);
}

}  // namespace fusejit
