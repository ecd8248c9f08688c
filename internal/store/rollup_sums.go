package store

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file sums the deltas of one round of the rollup in memory.
//
// A sum's key starts with its day and its kind, and sorts like the index of its table. The views
// in migrations/023_sums.sql build the same bytes, to compare them with rollup_state.last_key.

const (
	userSumKind  = 'u'
	labelSumKind = 'l'
	// keyPrefixSize covers the day and the kind.
	keyPrefixSize = 5

	// sumOverheadBytes is the memory of one sum without its key.
	sumOverheadBytes = 104
	// maxMagnitude leaves room below the largest int64 for one more batch of the largest charges.
	maxMagnitude = 1 << 62
)

func appendKeyPrefix(b []byte, hourNumber int32, kind byte) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(hourNumber/24)), kind)
}

func appendUserKey(b []byte, hourNumber int32, user, labels []byte) []byte {
	b = append(append(appendKeyPrefix(b, hourNumber, userSumKind), user...), 0)
	return append(binary.BigEndian.AppendUint32(b, uint32(hourNumber)), labels...)
}

func appendLabelKey(b []byte, hourNumber int32, name, value, model string) []byte {
	b = append(append(appendKeyPrefix(b, hourNumber, labelSumKind), name...), 0)
	return append(append(append(b, value...), 0), model...)
}

type keyedSum struct {
	key string
	quota.Spend
	price int64 // of a sum by account
}

// roundSums is the sums of one round. The zero value is empty.
type roundSums struct {
	sums       []keyedSum
	indexByKey map[string]int
	sizeBytes  int
	magnitude  int64 // bounds the absolute value of every measure of every sum

	key    []byte // scratch space
	labels labelCache
}

func (s *roundSums) addByUser(hourNumber int32, user, labels []byte, spend quota.Spend) {
	s.magnitude += max(spend.Tokens, -spend.Tokens, spend.CostNanoUSD, -spend.CostNanoUSD)
	s.key = appendUserKey(s.key[:0], hourNumber, user, labels)
	s.addSpend(s.key, spend)
}

func (s *roundSums) addByLabel(hourNumber int32, labelsJSON []byte, spend quota.Spend) error {
	labels, err := s.labels.decode(labelsJSON)
	if err != nil {
		return fmt.Errorf("labels %q in the rollup queue: %w", labelsJSON, err)
	}
	model := labels[quota.LabelModel]
	for name, value := range labels {
		s.key = appendLabelKey(s.key[:0], hourNumber, name, value, model)
		s.addSpend(s.key, spend)
	}
	return nil
}

// addSpend returns the sum with that key, which is valid until the next call.
func (s *roundSums) addSpend(key []byte, spend quota.Spend) *keyedSum {
	if index, ok := s.indexByKey[string(key)]; ok {
		s.sums[index].Add(spend)
		return &s.sums[index]
	}
	if s.indexByKey == nil {
		s.indexByKey, s.labels = map[string]int{}, labelCache{}
	}
	sum := keyedSum{key: string(key), Spend: spend}
	s.indexByKey[sum.key], s.sums = len(s.sums), append(s.sums, sum)
	s.sizeBytes += len(key) + sumOverheadBytes
	return &s.sums[len(s.sums)-1]
}

// takeSumsAfter empties s, and returns its sums with keys after lastKey, in order.
func (s *roundSums) takeSumsAfter(lastKey string) []keyedSum {
	sums := slices.DeleteFunc(s.sums, func(sum keyedSum) bool { return sum.key <= lastKey })
	*s = roundSums{}
	slices.SortFunc(sums, func(a, b keyedSum) int { return strings.Compare(a.key, b.key) })
	return sums
}

// encodeSumsPage returns the SQL function that stores page, and its arguments after the
// lease's token. The keys of page must have the same prefix.
func encodeSumsPage(r *pg.Request, page []keyedSum) (function string, params []pg.Param) {
	lastKey := []byte(page[len(page)-1].key)
	params = []pg.Param{pg.EncodeBytes(lastKey), pg.EncodeInt32(int32(binary.BigEndian.Uint32(lastKey)))}
	switch lastKey[keyPrefixSize-1] {
	case userSumKind:
		function, params = "add_user_spend", append(params, encodeUserKeys(r, page)...)
	case labelSumKind:
		function, params = "add_label_spend", append(params, encodeLabelKeys(r, page)...)
	default:
		function, params = "add_account_spend", append(params, encodeAccountKeys(r, page)...)
	}
	spend := newSpendColumns(r)
	for _, sum := range page {
		spend.appendSpend(sum.Spend)
	}
	return function, append(params, spend.encodeParams()...)
}

func encodeUserKeys(r *pg.Request, page []keyedSum) []pg.Param {
	users, hourNumbers, labelSets, hashes := r.NewArray(pg.Text), r.NewArray(pg.Int32), r.NewArray(pg.Text), r.NewArray(pg.UUID)
	var rest []byte
	for _, sum := range page {
		user, hourAndLabels, _ := strings.Cut(sum.key[keyPrefixSize:], "\x00")
		rest = append(rest[:0], hourAndLabels...)
		hash := sha256.Sum256(rest[4:])
		users.AppendText(user)
		hourNumbers.AppendInt32(int32(binary.BigEndian.Uint32(rest)))
		labelSets.AppendBytesOrNull(rest[4:])
		hashes.AppendUUIDOrNull([16]byte(hash[:]))
	}
	return []pg.Param{users.Encode(), hourNumbers.Encode(), labelSets.Encode(), hashes.Encode()}
}

func encodeLabelKeys(r *pg.Request, page []keyedSum) []pg.Param {
	names, values, models := r.NewArray(pg.Text), r.NewArray(pg.Text), r.NewArray(pg.Text)
	for _, sum := range page {
		name, valueAndModel, _ := strings.Cut(sum.key[keyPrefixSize:], "\x00")
		value, model, _ := strings.Cut(valueAndModel, "\x00")
		names.AppendText(name)
		values.AppendText(value)
		models.AppendText(model)
	}
	return []pg.Param{names.Encode(), values.Encode(), models.Encode()}
}
