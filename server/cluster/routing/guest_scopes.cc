#include "server/cluster/routing/guest_scopes.h"

namespace tensoryard::cluster {

void GuestScopes::NoteRelayed(uint64_t scope, uint64_t session) {
  const MutexLock lock(mu_);
  relayed_[session].insert(scope);
}

uint64_t GuestScopes::StandIn(uint64_t session, uint64_t scope) {
  if (session == context_.directory.session()) return scope;
  const MutexLock lock(mu_);
  Guest& guest = guests_[{session, scope}];
  if (guest.scope == 0) guest.scope = context_.manager.OpenScope();
  guest.heard = Now();
  return guest.scope;
}

void GuestScopes::Hear(const peer::Scopes& news) {
  const MutexLock lock(mu_);
  for (const uint64_t scope : news.open()) {
    if (const auto guest = guests_.find({news.session(), scope}); guest != guests_.end())
      guest->second.heard = Now();
  }
  for (const uint64_t scope : news.closed()) {
    if (const auto guest = guests_.extract({news.session(), scope}))
      context_.manager.CloseScope(guest.mapped().scope);
  }
}

void GuestScopes::Sweep() {
  const Instant::duration lease = context_.settings().lease();
  std::map<uint64_t, peer::Scopes> news;
  {
    const MutexLock lock(mu_);
    std::erase_if(guests_, [&](const auto& guest) {
      const bool is_silent = Now() - guest.second.heard > 3 * lease;
      if (is_silent) context_.manager.CloseScope(guest.second.scope);
      return is_silent;
    });
    const bool is_due = Now() >= next_news_;
    if (is_due) next_news_ = Now() + lease / 5;
    for (auto& [session, scopes] : relayed_) {
      std::erase_if(scopes, [&, session = session](uint64_t scope) {
        const bool is_open = context_.manager.IsOpen(scope);
        if (!is_open) news[session].add_closed(scope);
        if (is_open && is_due) news[session].add_open(scope);
        return !is_open;
      });
    }
    std::erase_if(relayed_, [](const auto& each) { return each.second.empty(); });
  }
  for (auto& [session, message] : news) {
    message.set_session(context_.directory.session());
    context_.shards.Tell(session, "KeepScopes", message);
  }
}

}  // namespace tensoryard::cluster
