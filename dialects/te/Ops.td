#ifndef TE_OPS_TD
#define TE_OPS_TD

include "dialects/te/Primitives.td"
include "dialects/te/LayerOps.td"
include "dialects/te/GemmOps.td"
include "dialects/te/LossOps.td"
include "dialects/te/ScalingOps.td"
include "dialects/te/DataOps.td"
include "dialects/te/ExpertOps.td"
include "dialects/te/AttentionOps.td"
include "dialects/te/CollectiveOps.td"
include "dialects/te/RingAttentionOps.td"

#endif // TE_OPS_TD
