#include "runtime/request.hpp"

#include "fusejit/version.hpp"
#include "support/error.hpp"
#include "support/value.hpp"
#include "templates/embedded.hpp"

namespace fusejit {
namespace {

Key key_of(const Program& program, Arch arch) {
  std::vector<Field> fields{{"name", program.name},
                            {"kind", program.builtin ? "op" : "kernel"},
                            {"arch", program.target(arch).name()}};
  for (const auto& [name, value] : program.params) {
    // In a user's kernel the type is a choice too, and a miss should be able to show it.
    const bool marked = !program.builtin && std::holds_alternative<float>(variant_of(value));
    fields.push_back({"param " + name, to_text(value) + (marked ? "f" : "")});
  }
  for (const auto& [name, value] : program.variant) {
    fields.push_back({"variant " + name, to_text(value)});
  }
  for (std::size_t i = 0; i < program.flags.size(); ++i) {
    fields.push_back({formatted("flag {}", i + 1), program.flags[i]});
  }
  fields.push_back({"entry", program.entry});
  fields.push_back({"preamble", hex(sha256(program.preamble()))});
  for (const SourceFile& file : *program.files)
    fields.push_back({"file " + file.name, file.digest});
  if (!program.builtin) fields.push_back({"library", std::string(standard_headers_digest())});
  return Key(std::move(fields));
}

}  // namespace

Request::Request(Program program, Arch arch)
    : program(std::move(program)), arch(arch), key(key_of(this->program, arch)) {
  if (this->program.builtin && arch.number < 80) {
    reject("{}: built-in ops need sm_80 or later, not {}", this->program.name, arch.name());
  }
}

std::string Request::describe() const {
  return formatted("{} for {}", program.describe(), key["arch"]);
}

std::string this_writer() {
  std::string digests(standard_headers_digest());
  for (const EmbeddedFile& file : embedded_templates()) digests += file.digest;
  return formatted("fusejit {}.{}.{} {:016x}", FUSEJIT_VERSION_MAJOR, FUSEJIT_VERSION_MINOR,
                   FUSEJIT_VERSION_PATCH, checksum(digests));
}

}  // namespace fusejit
