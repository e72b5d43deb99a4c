// The functions that Python calls. Text that one returns lasts until the next call.
#include <cstdio>
#include <cstdlib>

#include "emulator_entry.h"
#include "host/device.h"
#include "isa/decoder.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace emu {
namespace {

// These two mirror binding.py.
struct Settings {
  const u64* clusters;
  u64 cluster_count, arch, sms, host_threads, is_seeded, seed, is_crowded;
};
struct Memory {
  const char* name;
  u64 address, bytes, writable;
};

const char* answer(std::string words) {
  static std::string kept;
  return (kept = std::move(words)).c_str();
}

std::string json_array(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += text(list.empty() ? "" : ", ", item);
  return "[" + list + "]";
}

std::string json_counts(const Counts& c) {
  return text("{\"sm\": ", c.sm, ", \"smem_fill_bytes\": ", c.smem_fill_bytes,
              ", \"mmas\": ", c.mmas, ", \"mma_cycles\": ", i64(c.mma_cycles * 1000),
              "e-3, \"sfu_ops\": ", c.sfu_ops, ", \"tail_sfu_ops\": ", c.tail_sfu_ops,
              ", \"mma_smem_bytes\": ", c.mma_smem_bytes,
              ", \"tail_store_requests\": ", c.tail_store_requests,
              ", \"store_bytes\": ", c.store_bytes, ", \"store_sectors\": ", c.store_sectors,
              ", \"instructions_before_first_load\": ", c.instructions_before_first_load, "}");
}

std::string json_report(const Session& session) {
  const Outcome& outcome = session.outcome;
  const auto pair = [](auto& kind, auto& message) {
    return json_array({json_string(kind), json_string(message)});
  };
  std::vector<std::string> departures, ctas;
  for (const auto& [kind, message] : outcome.departures) departures.push_back(pair(kind, message));
  for (const Counts& counts : outcome.ctas) ctas.push_back(json_counts(counts));
  return text(
      "{\"fault\": ", outcome.fault ? pair(outcome.fault->kind, outcome.fault->message) : "null",
      ", \"departures\": ", json_array(departures), ", \"ctas\": ", json_array(ctas),
      ", \"launches\": ", json_array(session.launches),
      ", \"tensor_maps\": ", json_array(session.tensor_maps), "}");
}

void note_host_failure(std::string_view message) {
  guarded([&] { fault("host", message); });
}

[[noreturn]] void escape(std::initializer_list<Piece> message) {
  const Session& session = device().session;
  note_host_failure(join(message));
  if (session.escape) std::longjmp(*session.escape, 1);
  // Python made this call, and no jump may cross it.
  const Fault& first = *session.outcome.fault;
  std::fprintf(stderr, "[%s] %s\n", first.kind.c_str(), first.message.c_str());
  std::fflush(nullptr);
  std::_Exit(1);
}

}  // namespace

std::string json_string(std::string_view words) {
  std::string quoted = "\"";
  for (const char c : words) {
    quoted += u8(c) < ' ' || c == '"' || c == '\\' ? "\\u00" + json_hex(&c, 1).substr(1, 2)
                                                   : std::string(1, c);
  }
  return quoted + '"';
}

std::string json_hex(const void* data, size_t bytes) {
  std::string quoted = "\"";
  for (const u8 byte : std::string_view(static_cast<const char*>(data), bytes)) {
    quoted += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return quoted + '"';
}

// The linker sends the source's ways of ending the process here.
EXPORT void __wrap_abort() { escape({"the host code called abort()"}); }
EXPORT void __wrap_exit(int status) { escape({"the host code called exit(", status, ")"}); }
EXPORT void __wrap___assert_fail(const char* claim, const char* file, unsigned line, const char*) {
  escape({"the host code's assertion `", claim, "` failed at ", file, ":", line});
}

// Starts a session, which takes in every CUDA call until the next one starts.
EXPORT void emulator_begin(const Settings* s) {
  Session& session = device().session = {};
  session.outcome.fault = device().load_fault;
  guarded([&] {
    session.options = {gpu_of(s->arch),
                       u32(s->host_threads),
                       s->is_seeded ? std::optional(s->seed) : std::nullopt,
                       {s->clusters, s->clusters + s->cluster_count},
                       s->is_crowded != 0};
    if (s->sms) session.options.gpu.sms = s->sms;
  });
}

// Says what kernels may touch from now on, beside what they got from cudaMalloc.
EXPORT void emulator_map(const Memory* all, u64 count) {
  std::vector<Buffer>& tensors = device().session.tensors = {};
  for (const Memory* m = all; m < all + count; ++m) {
    tensors.push_back({m->name, m->address, m->bytes, m->writable != 0, true});
  }
}

EXPORT void emulator_call(decltype(emulator_entry)* entry, const Arguments* arguments) {
  std::jmp_buf escape;
  device().session.escape = &escape;
  if (!setjmp(escape)) {
    try {
      if (!device().session.outcome.fault) entry(*arguments);
    } catch (const std::exception& error) {
      note_host_failure(error.what());
    } catch (...) {
      note_host_failure("the host code threw an exception");
    }
  }
  device().session.escape = nullptr;
}

EXPORT int emulator_refuse(const char* call) {
  return guarded(
      [&] { fault("unsupported", "the host calls ", call, ", which is not implemented"); });
}

EXPORT const char* emulator_report() { return answer(json_report(device().session)); }

// One line for each instruction, in any kernel, that would fault as unsupported.
EXPORT const char* emulator_unsupported() {
  std::string lines = device().load_fault ? device().load_fault->message + "\n" : "";
  try {
    for (const auto& [stub, kernel] : device().kernels) {
      if (!kernel.module) continue;
      Program program(*kernel.module, kernel.name);
      decode(program);
      for (const std::string& line : program.unsupported) lines += line + "\n";
    }
  } catch (const Fault& fault) {
    lines += fault.message + "\n";
  }
  return answer(lines);
}

}  // namespace emu
