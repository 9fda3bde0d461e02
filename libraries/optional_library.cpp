#include "libraries/optional_library.hpp"

#include "jit/toolchain.hpp"

namespace fusejit {

SharedLibrary OptionalLibrary::open(const fs::path& setting) const {
  const auto load = [&](const fs::path& path) {
    return SharedLibrary(path, ErrorKind::driver, advice);
  };
  if (!setting.empty() && !is_folder(setting)) return load(setting);
  for (const std::string& name : file_names) {
    if (setting.empty() && dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr)
      return load(name);
  }
  const std::vector<SearchPlace> places =
      setting.empty() ? install_places(wheel) : std::vector<SearchPlace>{{"setting", setting}};
  for (const SearchPlace& place : places) {
    for (const char* folder : {"", "lib64", "lib"}) {
      for (const std::string& name : file_names) {
        if (const fs::path path = place.path / folder / name; is_file(path)) return load(path);
      }
    }
  }
  return load(setting / file_names.front());
}

}  // namespace fusejit
