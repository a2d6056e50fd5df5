# Mixing against replacing the statistics, cross-domain pairing, and alpha.
config: mixstyle/pacs
rows:
  mixing: {}
  replacing: {MIXSTYLE.REPLACE: true}
  cross_domain: {MIXSTYLE.CROSS_DOMAIN: true}
  alpha_02: {MIXSTYLE.ALPHA: 0.2}
  alpha_03: {MIXSTYLE.ALPHA: 0.3}
  alpha_04: {MIXSTYLE.ALPHA: 0.4}
