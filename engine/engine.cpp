// Puts an Engine together. Its recorder reads manifests, and so knows the ops; the ops run on its
// state, which therefore knows the recorder only as an observer.
#include "engine/recorder.hpp"
#include "runtime/engine_state.hpp"
#include "runtime/settings.hpp"

namespace fusejit {

Engine::Engine() : Engine(Config::from_environment()) {}

Engine::Engine(const Config& config) {
  const Config full = settled(config);
  state_ = std::make_shared<EngineState>(full, recorder_for(full));
}

}  // namespace fusejit
