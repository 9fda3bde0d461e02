#include "deploy/pack.hpp"

#include "support/error.hpp"

namespace fusejit {

Outcome pack_one(Fetcher& fetcher, const Job& job) {
  using enum Outcome::Status;
  try {
    Fetcher::Fetched fetched = fetcher.fetch(job.request());
    Entry entry{std::move(fetched.entry.key), std::move(fetched.entry.binary)};
    entry.binary.log.clear();
    return {fetched.compiled ? compiled : cached, entry.encode()};
  } catch (const std::exception& error) {
    return {failed, error.what()};
  }
}

void check_bundle_path(const fs::path& path) {
  std::error_code error;
  if (!is_folder(fs::absolute(path, error).parent_path())) {
    reject("cannot write {}: its folder does not exist", path.string());
  }
  if (!fs::exists(path, error)) return;
  const bool replaceable = is_file(path) && (path.extension() == ".fjb" ||
                                             fs::is_empty(path, error) || Bundle::is_bundle(path));
  if (!replaceable) reject("{} exists and is not a bundle; choose another name", path.string());
}

std::size_t write_bundle(const fs::path& path, std::vector<std::string> entries,
                         const Manifest& manifest, const std::string& writer) {
  const std::string bytes = Bundle::encode(std::move(entries), manifest.to_json(), writer);
  replace_file(path, bytes, path, Durability::flushed);
  return bytes.size();
}

}  // namespace fusejit
