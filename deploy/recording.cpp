#include "deploy/recording.hpp"

#include <algorithm>
#include <cerrno>

#include <fcntl.h>
#include <unistd.h>

#include "deploy/json_file.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// So many rewrites leave no room. Most programs record no more kernels than this.
constexpr int plain_rewrites = 16;

struct stat status_of(const File& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) fail_io("read", file.path());
  return status;
}

bool is_same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino && a.st_size == b.st_size;
}

bool is_same_time(const timespec& a, const timespec& b) {
  return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/// Keeps two writers from one place in a file, even where locks exclude nobody. If its process is
/// killed, the next rewrite clears it away.
class Claim {
 public:
  Claim(const fs::path& folder, ino_t file, std::size_t offset)
      : path_(
            staged_path(folder, formatted("{:016x}", checksum(formatted("{} {}", file, offset))))),
        is_held_(File::try_open(path_, O_WRONLY | O_CREAT | O_EXCL, S_IRUSR).has_value()) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {
    if (is_held_) unlink(path_.c_str());
  }

  bool is_held() const { return is_held_; }

 private:
  fs::path path_;
  bool is_held_;
};

/// `text` with rooms. Each is half as large as the text, or half as large again as what its list
/// has just gained, but they never let the manifest pass a reader's limits.
std::string with_rooms(std::string text, const std::vector<ManifestElement>& gained) {
  const std::size_t size = text.size();
  const auto values = 1 + static_cast<std::size_t>(std::ranges::count_if(
                              text, [](char c) { return c == ',' || c == '[' || c == '{'; }));
  constexpr std::size_t least_bytes_of_a_value = 2;
  const std::size_t spare = std::min(
      max_manifest_bytes - std::min(size, max_manifest_bytes),
      (JsonFile::max_values - std::min(values, JsonFile::max_values)) * least_bytes_of_a_value);
  for (const std::string_view list : {"ops", "kernels"}) {
    std::size_t gain = 0;
    for (const ManifestElement& element : gained)
      gain += element.list == list ? element.json.size() : 0;
    text = Room::add(std::move(text), list, std::min(std::max(size, 3 * gain), spare) / 2);
  }
  return text;
}

}  // namespace

bool Recording::add(const Manifest& latest, const Manifest& all,
                    std::chrono::milliseconds lock_timeout) {
  lock_timeout_ = lock_timeout;
  std::error_code error;
  fs::create_directories(parent_folder(link_target(given_path_)), error);
  const FileLock turn = take_turn();
  try {
    const bool is_current = catch_up() && !has_an_edited_source(latest);
    if (!is_current) load();
    const std::vector<ManifestElement> missing = missing_from(is_current ? latest : all, latest);
    if (missing.empty()) return true;
    added_ += missing.size();
    if (missing.size() > 1 || !write_in_room(missing[0])) {
      if (is_current && !rooms_.empty()) load();  // Others' additions could hide a person's edit.
      rewrite(missing_from(all, latest), ++rewrites_ > plain_rewrites);
    }
    needs_tidying_ = !rooms_.empty();
  } catch (...) {
    status_.reset();
    throw;
  }
  return turn.status() == FileLock::Status::held;
}

void Recording::tidy() {
  if (!std::exchange(needs_tidying_, false)) return;
  added_ = 0;
  const FileLock turn = take_turn();
  load();
  if (!rooms_.empty()) rewrite({}, false);
}

FileLock Recording::take_turn() {
  path_ = link_target(given_path_);
  return {path_.string() + ".fusejit-lock", lock_timeout_};
}

void Recording::load() {
  status_.reset();
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0 && errno != ENOENT) fail_io("read", path_);
  if (status.st_nlink == 0 || (S_ISREG(status.st_mode) && status.st_size == 0))
    return remember(Manifest().to_json(), {});

  auto [bytes, contents] = read_manifest(path_);
  const std::string decoded = decode_text(bytes);
  const bool is_in_utf8 = bytes.ends_with(decoded);
  remember(is_in_utf8 ? std::move(bytes) : std::string(utf8_mark) + decoded, std::move(contents));
  if (!is_in_utf8) rooms_.clear();  // They lie at other offsets in the file.
  status_ = status;
}

void Recording::remember(std::string text, ManifestContents contents) {
  text_ = std::move(text);
  contents_ = std::move(contents);
  rooms_ = Room::find_all(text_);
  for (const auto& [sources, members] : contents_.references) once_referred_to_.insert(sources);
}

/// Reads what others have written in the rooms. False if the file must be read whole.
bool Recording::catch_up() {
  if (!status_) return false;
  const auto file = File::try_open(path_, O_RDONLY);
  if (!file) return false;
  const struct stat now = status_of(*file);
  if (!is_same_file(now, *status_)) return false;

  bool is_explained = is_same_time(now.st_mtim, status_->st_mtim);
  for (Room& room : rooms_) {
    const std::size_t known = room.elements().size();
    if (!room.catch_up(*file)) return false;
    for (const std::string& json : std::span(room.elements()).subspan(known)) {
      note({room.list(), json});
      is_explained = true;
    }
  }
  status_ = now;
  return is_explained;
}

/// Whether `manifest` uses a file that the recording refers to, and that has changed since then.
bool Recording::has_an_edited_source(const Manifest& manifest) const {
  if (contents_.files.empty()) return false;
  for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
    if (item->op != nullptr) continue;
    for (const SourceFile& file : *item->program.files) {
      std::error_code error;
      const auto read = contents_.files.find(fs::canonical(file.path, error));
      if (read != contents_.files.end() && read->second != fs::last_write_time(file.path, error))
        return true;
    }
  }
  return false;
}

/// Whether `item` was recorded by a reference to files that have been edited since.
bool Recording::is_outdated(const ManifestItem& item) const {
  if (item.op != nullptr || contents_.references.empty()) return false;
  const std::string sources = sources_of(item.program);
  return once_referred_to_.contains(sources) && !contents_.references.contains(sources);
}

/// Takes account of an element that the file has gained.
void Recording::note(const ManifestElement& element) {
  const std::string text =
      with_elements(Manifest().to_json(), {{element.list, element.json, contents_.version}});
  const ManifestContents added = parse_contents(text, path_, parent_folder(path_));
  contents_.manifest.add(added.manifest);
  contents_.combinations += added.combinations;
}

std::vector<ManifestElement> Recording::missing_from(const Manifest& manifest,
                                                     const Manifest& latest) const {
  std::vector<ManifestElement> missing;
  const std::vector<Arch> archs = ManifestAccess::archs(contents_.manifest);
  for (const Arch arch : ManifestAccess::archs(manifest)) {
    if (std::ranges::count(archs, arch) == 0) missing.push_back(element_of(arch));
  }
  for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
    if (ManifestAccess::items(contents_.manifest).contains(identity)) continue;
    if (is_outdated(*item) && !ManifestAccess::items(latest).contains(identity)) continue;
    missing.push_back(element_of(*item, contents_));
  }
  for (const auto& [identity, extension] : ManifestAccess::extensions(manifest)) {
    if (!ManifestAccess::extensions(contents_.manifest).contains(identity))
      missing.push_back(element_of(*extension));
  }
  return missing;
}

bool Recording::write_in_room(const ManifestElement& element) {
  const auto room = std::ranges::find(rooms_, element.list, &Room::list);
  if (room == rooms_.end() || !status_ || element.version > contents_.version ||
      contents_.combinations >= ManifestAccess::max_items)
    return false;
  const Claim claim(parent_folder(path_), status_->st_ino, room->next_offset());
  std::optional<File> file = File::try_open(path_, O_RDWR);
  if (!claim.is_held() || !file || !is_same_file(status_of(*file), *status_) ||
      !room->write(*file, element.json))
    return false;
  status_ = status_of(*file);
  file->close();
  note(element);
  return true;
}

/// Whether `text`, which is the file without its rooms, is as Manifest::to_json() writes it.
bool Recording::is_in_fixed_form(const std::string& text) const {
  if (!contents_.references.empty()) return false;
  try {
    if (rooms_.empty()) return text == contents_.manifest.to_json();
    return text == parse_manifest(text, path_, parent_folder(path_)).to_json();
  } catch (const Error&) {
    return false;  // It holds a kernel that only a person can write down.
  }
}

void Recording::rewrite(const std::vector<ManifestElement>& added, bool leave_room) {
  status_.reset();
  std::vector<ManifestElement> gained;
  for (const Room& room : rooms_) {
    for (const std::string& json : room.elements()) gained.push_back({room.list(), json});
  }
  gained.insert(gained.end(), added.begin(), added.end());

  const std::string before = Room::remove_all(text_, rooms_);
  std::string text = with_elements(before, gained);
  ManifestContents contents = parse_contents(text, path_, parent_folder(path_));
  if (is_in_fixed_form(before)) text = contents.manifest.to_json();
  if (leave_room) text = with_rooms(std::move(text), gained);
  save_file(path_, text, Durability::flushed);

  remember(std::move(text), std::move(contents));
  // Without a lock, it may be another process's by now.
  const File file = File::for_reading(path_);
  if (file.read(0, text_.size() + 1) == text_) status_ = status_of(file);
}

}  // namespace fusejit
