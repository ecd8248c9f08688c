-- Marks usage that had no price, and stores the details that most usage lacks and the weights of its tokens.
ALTER TABLE ration.history ADD COLUMN unpriced boolean, ADD COLUMN details text;
COMMENT ON COLUMN ration.history.details IS
    'Null, or a JSON object: m, the served model, or s, what it adds to the requested one; t, the served tier; d, token details; '
    'i, item counts; a, additional models; p, the provider''s cost in nano-dollars; u, the missing prices.';

ALTER TABLE ration.limits ADD COLUMN token_weights bigint[] CONSTRAINT limit_has_four_token_weights CHECK (cardinality(token_weights) = 4);
COMMENT ON COLUMN ration.limits.token_weights IS 'In thousandths, for input, output, cache_read and cache_write; null if each is 1.';
