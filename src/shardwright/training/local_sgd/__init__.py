"""Local SGD: replicas that synchronize once in many steps, by DiLoCo, gossip or a server."""
