// The C interface of the library's binaries. Nothing in it or behind it knows of torch.
//
// A binary holds one file of ops/, built for one target and one format of tokens. Its call is a
// struct of host/calls.h, which the caller has held to the rules of the library's rules.py.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

// What nvfp4_choose decides. It depends on no address, so it serves all calls that are alike.
struct Nvfp4Decision {
  int64_t workspace_bytes;
  int device;             // The caller sets this.
  int sms, shared_bytes;  // The device's.
  int config, variant;
};

// These return null, or else a message that lasts until this thread's next call. Both leave the
// decision's device as the current one. An empty `config` asks for the best.
#pragma GCC visibility push(default)
extern "C" const char* nvfp4_choose(const void* call, const char* config, Nvfp4Decision* decision);

// Enqueues the call's launches. `workspace` may hold anything, from a multiple of 256 bytes.
extern "C" const char* nvfp4_run(const void* call, const Nvfp4Decision* decision, void* workspace,
                                 cudaStream_t stream);

// A line for each.
extern "C" const char* nvfp4_config_names();
#pragma GCC visibility pop
