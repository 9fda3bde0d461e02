// The entry format, version 1. Integers are little-endian.
//
//   entry    = "FJKE" version:u32 section* checksum:u64     XXH3-64 of all that precedes it
//   section  = tag:u32 payload:string
//   string   = size:u32 byte{size}
//
//   tag  payload
//   1    key       (label:string value:string)*             its SHA-256 is the kernel's id
//   2    compiler  major:u32 minor:u32 build:string headers:u32 tool:string?     tool if not NVRTC
//   3    kernel    symbol:string signature:string registers:u32 shared:u32 local:u32 spill:u32
//                  waits:u32 count:u32 parameter_size:u32{count}
//   4    code      byte*                                    a cubin, unless there is a tool
//   5    log       byte*                                    optional
//   6    source    name:string text:string                  optional, one per file
//   7    time      microseconds:u64                         optional
//   8    unverified                                         optional, and empty
//   9    toolkit   (name:string checksum:u64)*              optional; XXH3-64 of each header
//   10   syncs                                              optional, and empty
//   11   refusal                                            optional, and empty
//
// The key comes first. Readers skip tags that they do not know, and bytes after the fields that
// they know.
#include "cache/entry.hpp"

#include <climits>

#include "cache/bytes.hpp"

namespace fusejit {
namespace {

constexpr std::string_view entry_magic = "FJKE";
constexpr std::uint32_t entry_version = 1;

enum class Tag : std::uint32_t {
  key = 1,
  compiler,
  kernel,
  cubin,
  log,
  source,
  time,
  unverified,
  toolkit,
  syncs,
  refusal
};

std::uint32_t to_u32(int value) { return static_cast<std::uint32_t>(value); }
int read_int(ByteReader& in) { return static_cast<int>(in.u32() & INT_MAX); }

void read_section(Tag tag, std::string_view payload, Entry& entry, std::string_view& code) {
  ByteReader in(payload);
  Binary& binary = entry.binary;
  switch (tag) {
    case Tag::key:
      entry.key = Key::decode(payload);
      break;
    case Tag::compiler:
      binary.compiler = {read_int(in), read_int(in), std::string(in.string()), read_int(in)};
      if (!in.done()) binary.compiler.tool = in.string();
      break;
    case Tag::kernel:
      binary.symbol = in.string();
      binary.signature = in.string();
      binary.resources = {read_int(in), read_int(in), read_int(in), read_int(in)};
      binary.waits = in.u32() != 0;
      binary.parameter_sizes.clear();
      for (auto count = in.u32(); count > 0; --count) binary.parameter_sizes.push_back(in.u32());
      break;
    case Tag::cubin:
      code = payload;
      break;
    case Tag::log:
      binary.log = payload;
      break;
    case Tag::source:
      entry.sources.push_back({std::string(in.string()), std::string(in.string())});
      break;
    case Tag::time:
      entry.compile_time = std::chrono::microseconds(in.u64());
      break;
    case Tag::unverified:
      entry.is_unverified = true;
      break;
    case Tag::toolkit:
      binary.toolkit_headers.emplace();
      while (!in.done()) binary.toolkit_headers->push_back({std::string(in.string()), in.u64()});
      break;
    case Tag::syncs:
      binary.syncs_grid = true;
      break;
    case Tag::refusal:
      entry.is_refusal = true;
      break;
  }
}

/// Leaves the code where it is, in `bytes`.
Entry read_entry(std::string_view bytes, std::string_view& code) {
  if (bytes.size() < 16 || !bytes.starts_with(entry_magic))
    fail(ErrorKind::format, "it is not an entry");
  const std::string_view body = bytes.substr(0, bytes.size() - 8);
  if (ByteReader(bytes.substr(body.size())).u64() != checksum(body)) {
    fail(ErrorKind::format, "its checksum is wrong");
  }
  ByteReader in(body.substr(entry_magic.size()));
  if (const std::uint32_t found = in.u32(); found != entry_version) {
    fail(ErrorKind::format, "its format is version {}; upgrade fusejit to read it", found);
  }

  Entry entry;
  while (!in.done()) {
    const auto tag = static_cast<Tag>(in.u32());
    read_section(tag, in.string(), entry, code);
  }
  if (entry.key.fields().empty() || entry.binary.compiler.major == 0 ||
      entry.binary.symbol.empty() || code.empty()) {
    fail(ErrorKind::format, "it lacks a required section");
  }
  return entry;
}

}  // namespace

std::string Entry::encode() const {
  ByteWriter out;
  out.raw(entry_magic).u32(entry_version);
  const auto section = [&](Tag tag, std::string_view payload) {
    out.u32(static_cast<std::uint32_t>(tag)).string(payload);
  };
  const auto& [major, minor, build, headers, tool] = binary.compiler;
  ByteWriter compiler;
  compiler.u32(to_u32(major)).u32(to_u32(minor)).string(build).u32(to_u32(headers));
  if (!tool.empty()) compiler.string(tool);
  const auto& [registers, shared, local, spill] = binary.resources;
  ByteWriter kernel;
  kernel.string(binary.symbol).string(binary.signature);
  for (const int count : {registers, shared, local, spill}) kernel.u32(to_u32(count));
  kernel.u32(binary.waits ? 1 : 0).u32(static_cast<std::uint32_t>(binary.parameter_sizes.size()));
  for (const std::uint32_t size : binary.parameter_sizes) kernel.u32(size);

  section(Tag::key, key.encode());
  section(Tag::compiler, compiler.bytes());
  section(Tag::kernel, kernel.bytes());
  section(Tag::cubin, binary.cubin);
  if (!binary.log.empty()) section(Tag::log, binary.log);
  for (const auto& [name, text] : sources) {
    section(Tag::source, ByteWriter().string(name).string(text).bytes());
  }
  if (compile_time) {
    section(Tag::time, ByteWriter().u64(static_cast<std::uint64_t>(compile_time->count())).bytes());
  }
  if (is_unverified) section(Tag::unverified, "");
  if (binary.toolkit_headers) {
    ByteWriter toolkit;
    for (const auto& [name, sum] : *binary.toolkit_headers) toolkit.string(name).u64(sum);
    section(Tag::toolkit, toolkit.bytes());
  }
  if (binary.syncs_grid) section(Tag::syncs, "");
  if (is_refusal) section(Tag::refusal, "");
  if (out.bytes().size() + 8 > max_bytes) fail(ErrorKind::io, "the kernel is too large to store");
  return out.u64(checksum(out.bytes())).take();
}

std::uint32_t Entry::key_size(std::string_view head) {
  ByteReader in(head);
  if (in.raw(entry_magic.size()) != entry_magic || in.u32() != entry_version ||
      static_cast<Tag>(in.u32()) != Tag::key) {
    fail(ErrorKind::format, "it is not an entry");
  }
  return in.u32();
}

Entry Entry::decode(std::string_view bytes) {
  std::string_view code;
  Entry entry = read_entry(bytes, code);
  entry.binary.cubin = code;
  return entry;
}

Entry Entry::decode(std::string bytes, const Digest& id, std::uint64_t compiler) {
  std::string_view code;
  Entry entry = read_entry(bytes, code);
  if (entry.key.id() != id || compiler_tag(entry.binary.compiler) != compiler) {
    fail(ErrorKind::format, "it holds another kernel than its name says");
  }
  // The buffer is reused, since fresh pages for a precompiled header take 0.1 s.
  bytes.erase(0, static_cast<std::size_t>(code.data() - bytes.data())).resize(code.size());
  entry.binary.cubin = std::move(bytes);
  return entry;
}

}  // namespace fusejit
