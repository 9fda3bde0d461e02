/// Gets a kernel's cubin from the stores, or else from the compiler. Needs no GPU.
#pragma once

#include <optional>
#include <string>

#include "runtime/chooser.hpp"
#include "runtime/lookup.hpp"
#include "runtime/request.hpp"

namespace fusejit {

class Fetcher {
 public:
  /// Either may be empty.
  struct Observer {
    /// Told of each request that resolve() is given, unless it fails to compile.
    std::function<void(const Request&)> kernel;

    /// Told of each extension that is loaded, and of why no store can hold it, if none can.
    std::function<void(const Key&, const std::string& problem)> extension;
  };

  Fetcher(const Config& config, Tally& tally, Observer observer);

  /// What a call does on a miss in memory. It follows Config::compile. A cubin of an older
  /// architecture that runs on the request's is taken from a bundle, and from the caches too where
  /// compiling is not `on` or not possible.
  Entry resolve(const Request& request, const Planner& plan, DriverLimit limit);

  /// This request or its substitute, from a store or else the compiler, whatever Config::compile
  /// says.
  Fetched fetch(const Request& request, const Planner& plan, DriverLimit limit = {});

  /// For a GPU that is newer than NVRTC: the request for the newest architecture that NVRTC knows
  /// and that GPU runs. Nothing if it needs none, or has none.
  std::optional<Request> substitute_for(const Request& request, const Planner& plan);

  /// What resolve() finds with compiling off.
  std::optional<Fetched> find_runnable(const Request& request, const Planner& plan,
                                       DriverLimit limit = {});

  /// Whether all that the disk has of it came from a remote unsigned, and so may not be used.
  bool holds_only_unsigned(const Request& request) const;

  const Observer& observer() const { return observer_; }
  Chooser& chooser() { return chooser_; }
  const Toolchain& toolchain() { return chooser_.toolchain(); }
  Stores& stores() { return stores_; }

 private:
  /// What is `shipped`, in the Chooser's sense.
  enum class Shipped { nothing, bundles, everything };

  Lookup lookup_of(const Request& request, DriverLimit limit, Shipped shipped, Tier farthest);
  std::optional<Fetched> find(const Request& request, DriverLimit limit, Shipped shipped,
                              Tier farthest = Tier::remote);
  std::optional<Fetched> find_older(const Request& request, const Planner& plan, DriverLimit limit,
                                    Shipped shipped, Tier farthest = Tier::remote);
  Entry find_or_compile(const Request& request, const Planner& plan, DriverLimit limit);
  Fetched compile_once(const Request& request, DriverLimit limit);
  Entry build(const Request& request, DriverLimit limit);
  std::string explain_miss(const Request& request, DriverLimit limit);
  std::string explain_refusal(const Request& request, const Entry& build, DriverLimit limit);
  bool are_all_unsigned(const std::vector<Entry>& builds) const;

  const Config& config_;
  Tally& tally_;
  Observer observer_;
  Chooser chooser_;
  Stores stores_;
};

}  // namespace fusejit
