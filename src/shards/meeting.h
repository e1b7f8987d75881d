// How ranks in several processes find rank 0. Each side proves that it knows the shared secret, without sending it.
#pragma once

#include <functional>
#include <string>

#include "bitmill/model.h"
#include "shards/health.h"
#include "shards/socket.h"

namespace bitmill::shards {

/// Throws `invalid_argument` for numbers out of range, a bad address, or a missing secret.
void check_nodes(const Nodes& nodes);

/// Listens on the master's address alone, until `count` connections have shown the secret.
void await_ranks(const Nodes& nodes, int count, const Patience& patience, const Health& health,
                 const std::function<void(Socket)>& on_arrival);
Socket call_master(const Nodes& nodes, const Patience& patience);

/// The network interface through which a connection goes, such as "lo". Empty if that is not known.
std::string interface_of(const Socket& socket);

}  // namespace bitmill::shards
