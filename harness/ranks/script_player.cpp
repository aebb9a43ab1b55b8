#include "harness/ranks/script_player.h"
#include "harness/io/errors.h"

namespace twinstep {
namespace {

void apply(const ScriptEvent& restart, ZeroSpec& zero) {
  zero.ranks = restart.ranks.value_or(zero.ranks);
  zero.stage = restart.stage.value_or(zero.stage);
}

}  // namespace

ScriptPlayer::ScriptPlayer(const Scenario& scenario, Cluster& cluster,
                           const optimized::CheckpointStore* store,
                           std::vector<std::string>& notices)
    : scenario_(scenario),
      cluster_(cluster),
      store_(store),
      notices_(notices),
      zero_(scenario.training.zero) {
  resume();
  play_due_events();
}

void ScriptPlayer::resume() {
  std::optional<optimized::Checkpoint> checkpoint;
  try {
    if (store_ != nullptr) checkpoint = store_->recover(notices_);
  } catch (const optimized::DamagedCheckpoint& damage) {
    throw RankFailure("the run could not resume: {}", damage.what());
  }
  if (checkpoint) resumed_from_ = checkpoint->progress();
  steps_ = saved_steps_ = checkpoint ? checkpoint->progress().steps : 0;
  // Events before the checkpoint are not played again, but their ranks and stage still hold.
  const std::vector<ScriptEvent>& events = scenario_.events;
  for (; next_event_ < events.size() && events[next_event_].after_step < steps_; ++next_event_) {
    apply(events[next_event_], zero_);
  }
  cluster_.start(zero_, checkpoint ? std::optional(checkpoint->folder()) : std::nullopt);
}

// Unlike the other events, an overflow happens again when its step is taken again.
void ScriptPlayer::before_step() {
  for (const ScriptEvent& event : scenario_.events) {
    if (event.action == Action::overflow && event.after_step == steps_) {
      cluster_.overflow_next_step(event.rank % zero_.ranks);
    }
  }
}

void ScriptPlayer::after_step() {
  steps_ += 1;
  if (scenario_.checkpoint_every && steps_ % *scenario_.checkpoint_every == 0) save();
  play_due_events();
}

void ScriptPlayer::save() {
  if (store_ == nullptr || saved_steps_ == steps_) return;
  cluster_.save(*store_);
  saved_steps_ = steps_;
}

void ScriptPlayer::play_due_events() {
  const std::vector<ScriptEvent>& events = scenario_.events;
  while (next_event_ < events.size() && events[next_event_].after_step == steps_) {
    const ScriptEvent& event = events[next_event_++];
    if (event.action == Action::restart) {
      save();
      cluster_.stop();
      apply(event, zero_);
      resume();
    } else if (event.action == Action::kill) {
      event.in_save ? cluster_.kill_in_save(*store_) : cluster_.kill(event.rank);
      resume();
    }
  }
}

}  // namespace twinstep
