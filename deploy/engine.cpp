// An Engine is put together here, because its recorder lies above the rest of it, in runtime/.
#include "deploy/recorder.hpp"
#include "runtime/engine_state.hpp"
#include "runtime/settings.hpp"

namespace fusejit {

Engine::Engine() : Engine(Config::from_environment()) {}

Engine::Engine(const Config& config) {
  const Config full = settled(config);
  state_ = std::make_shared<EngineState>(full, recorder_for(full));
}

}  // namespace fusejit
