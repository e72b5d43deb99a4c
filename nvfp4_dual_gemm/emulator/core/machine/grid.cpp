// Runs the clusters of a launch.
#include <atomic>
#include <random>
#include <thread>

#include "machine/machine.h"

namespace emu {
namespace {

constexpr int kFruitlessRounds = 4;  // After these, stalled clusters count as deadlocked.

void keep_outcome(Cluster& cluster, Outcome& outcome) {
  outcome.departures.merge(cluster.outcome.departures);
  outcome.handover.add(cluster.outcome.handover);
  for (const Cta& cta : cluster.ctas) outcome.ctas.push_back(cta.counts);
}

// Runs a cluster, and then any successors that it did not take over.
void run_alone(const Launch& launch, std::optional<u64> index, Outcome& outcome) try {
  while (index && !outcome.fault) {
    Cluster cluster(launch, *index);
    try {
      if (!cluster.run()) throw cluster.deadlock();
    } catch (const Fault& fault) {
      outcome.fault = fault;
    }
    keep_outcome(cluster, outcome);
    index = cluster.take_successor();
  }
} catch (const std::exception& error) {
  outcome.fault = {"host", text("the emulator failed: ", error.what())};
}

// Clusters that cannot wait for each other share out among the host's threads. They start in
// order and none is abandoned, so the first fault is the same on every run.
void run_apart(const Launch& launch, const std::vector<u64>& indices, Outcome& outcome) {
  std::vector<Outcome> outcomes(indices.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t at; (at = next++) < indices.size();) {
      run_alone(launch, indices[at], outcomes[at]);
      if (outcomes[at].fault) next = indices.size();
    }
  };
  std::vector<std::thread> helpers(std::min<size_t>(launch.options.host_threads, indices.size()));
  for (std::thread& helper : helpers) helper = std::thread(work);
  for (std::thread& helper : helpers) helper.join();
  for (Outcome& part : outcomes) {
    outcome.departures.merge(part.departures);
    outcome.handover.add(part.handover);
    outcome.ctas.insert(outcome.ctas.end(), part.ctas.begin(), part.ctas.end());
    if (part.fault) throw *part.fault;
  }
}

bool run_keeping_departures(Cluster& cluster, Outcome& outcome) {
  const auto keep = [&] {
    outcome.departures.insert(cluster.outcome.departures.begin(), cluster.outcome.departures.end());
  };
  try {
    const bool finished = cluster.run();
    return keep(), finished;
  } catch (const Fault&) {
    keep();
    throw;
  }
}

// A stalled cluster stays resident while others run, as long as there are SMs for them.
void run_together(const Launch& launch, std::vector<u64> indices, Outcome& outcome) {
  std::vector<std::unique_ptr<Cluster>> resident;
  const u64 room = launch.options.is_crowded ? 1 : std::max<u64>(launch.concurrent_clusters(), 1);
  if (const std::optional<u64> seed = launch.options.seed) {  // Any of the first wave may lead.
    const u64 wave = std::min<u64>(indices.size(), room);
    std::shuffle(indices.begin(), indices.begin() + wave, std::mt19937_64(*seed));
  }
  size_t next = 0;
  for (int fruitless = 0; next < indices.size() || !resident.empty(); ++fruitless) {
    if (fruitless > kFruitlessRounds) throw resident.front()->deadlock();
    if (next < indices.size() && resident.size() < room) {
      resident.push_back(std::make_unique<Cluster>(launch, indices[next++]));
      fruitless = 0;
    }
    for (size_t at = resident.size(); at-- > 0;) {
      Cluster& cluster = *resident[at];
      const u64 progress_before = cluster.progress;
      const bool finished = run_keeping_departures(cluster, outcome);
      if (cluster.progress != progress_before) fruitless = 0;
      if (!finished) continue;
      keep_outcome(cluster, outcome);
      if (const std::optional<u64> index = cluster.take_successor()) indices.push_back(*index);
      resident.erase(resident.begin() + at);
    }
  }
}

}  // namespace

void run_grid(const Launch& launch, Outcome& outcome) {
  std::vector<u64> indices = launch.options.clusters;
  for (u64 index : indices) {
    if (index < launch.clusters()) continue;
    fault("launch", "cluster ", index, " was asked for, but the grid has ", launch.clusters());
  }
  if (indices.empty()) {
    // Clusters that may be taken over start only as the successors of others.
    const u64 most = launch.program.clusters_take_over ? launch.clusters_per_wave() : ~u64{0};
    while (indices.size() < std::min(launch.clusters(), most)) indices.push_back(indices.size());
  }
  if (launch.program.clusters_communicate) return run_together(launch, indices, outcome);
  run_apart(launch, indices, outcome);
}

}  // namespace emu
