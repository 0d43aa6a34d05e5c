te_tablegen(TeShardPassesGen ${PROJECT_SOURCE_DIR}/include/te/Shard/Passes.td
  Passes.h.inc "-gen-pass-decls -name Shard")

te_library(TeShardPasses
  SOURCES AttentionRule.cpp ExpertRules.cpp GemmRule.cpp Generated.cpp IndexRules.cpp Layout.cpp
          Lookahead.cpp MappedRule.cpp OpMapping.cpp Rules.cpp Shard.cpp Sharder.cpp VocabularyRules.cpp
          CutAtCollectives.cpp Interleaving.cpp OverlapCollectives.cpp Rings.cpp Timing.cpp
  LINK TeTransforms
  DEPENDS TeShardPassesGen)
