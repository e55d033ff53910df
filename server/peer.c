#include "server/peer.h"

#include "proto/message.h"

void tw_peer_end(tw_peer *peer, tw_net *net, const tw_error *why, bool job_wide)
{
    tw_packet packet;
    if (why && tw_failure_pack(why, job_wide, &packet) == TW_OK) {
        tw_net_send(net, peer->stream, packet);
        tw_packet_release(&packet);
    }
    tw_net_close(net, peer->stream);
    peer->ended = true;
}
