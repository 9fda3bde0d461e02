/// The whole public API.
#pragma once

#include "fusejit/activation.hpp"
#include "fusejit/communicator.hpp"
#include "fusejit/config.hpp"
#include "fusejit/conv.hpp"
#include "fusejit/deploy.hpp"
#include "fusejit/dtype.hpp"
#include "fusejit/engine.hpp"
#include "fusejit/error.hpp"
#include "fusejit/kernel.hpp"
#include "fusejit/linear.hpp"
#include "fusejit/manifest.hpp"
#include "fusejit/ops.hpp"
#include "fusejit/scan.hpp"
#include "fusejit/source.hpp"
#include "fusejit/tensor.hpp"
#include "fusejit/version.hpp"
