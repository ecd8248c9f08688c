package accountcsv

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/policy"
)

const (
	// clearKeyword is the cell that clears a setting. An empty cell leaves it as it is.
	clearKeyword = "clear"
	// maxCachedNames bounds the caches of a cellParser.
	maxCachedNames = 4096
)

var (
	// damagedID matches what a spreadsheet makes of an id that it takes for a number or a formula.
	damagedID = regexp.MustCompile(`^(\d([.,]\d+)?[eE]\+\d+|\d{1,3}(,\d{3})+|\d+[.,]0+|=.*|#(N/A|[A-Z/0]+[!?]))$`)

	commaThousands   = regexp.MustCompile(`^\$?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$`)
	decimalComma     = regexp.MustCompile(`^\$?\d+,\d\d?$`)
	ambiguousDollars = regexp.MustCompile(`^\$?[1-9]\d{0,2}[.,]\d{3}$`)
)

// cellParser converts cells to a canonical form, from which buildUpdate cannot fail.
type cellParser struct {
	policy       *policy.Policy
	delimiter    rune
	plans, zones map[string]string // the canonical form of each name so far
}

func newCellParser(p *policy.Policy, delimiter rune) *cellParser {
	return &cellParser{p, delimiter, map[string]string{}, map[string]string{}}
}

func (p *cellParser) parseCell(c *column, text string) (string, error) {
	switch {
	case isMisencoded(text):
		return "", errors.New(notUTF8Advice)
	case c.kind == idColumn:
		return text, checkID(c, text)
	case text == "":
		return "", nil
	case c.kind == unnamedColumn:
		return "", fmt.Errorf("%.64q is in a column with no header: delete it, or %s", text, columnAdvice)
	case strings.EqualFold(text, clearKeyword):
		return clearKeyword, nil
	}
	switch c.kind {
	case planColumn:
		return findCachedName(p.plans, text, p.policy.FindPlan)
	case zoneColumn:
		return findCachedName(p.zones, text, policy.ParseZoneName)
	case anchorColumn:
		anchor, err := account.ParseAnchor(text)
		return string(anchor), err
	case seatsColumn:
		seats, err := p.parseNumber(text, policy.Requests, policy.Requests.ParseAmount)
		if rangeErr := account.CheckSeats(seats); err == nil && rangeErr != nil {
			err = fmt.Errorf("seats %w", rangeErr)
		}
		return strconv.FormatInt(seats, 10), err
	default:
		maximum, err := p.parseNumber(text, c.limit.Unit, c.limit.Unit.ParseMaximum)
		return strconv.FormatInt(maximum, 10), err
	}
}

func checkID(c *column, id string) error {
	switch err := account.CheckID(id); {
	case err != nil:
		return fmt.Errorf("the id %w", err)
	case id == c.header:
		return errors.New("the header is repeated: delete this line")
	case strings.ContainsFunc(id, func(r rune) bool { return !unicode.IsPrint(r) }):
		return fmt.Errorf("the id %q has an invisible character or a no-break space: remove or replace it", id)
	case !norm.NFC.IsNormalString(id):
		return fmt.Errorf("the id %+q has a decomposed accent, and ids are compared exactly: convert the file to Unicode NFC", id)
	case damagedID.MatchString(id):
		return fmt.Errorf("a spreadsheet has changed the id to %q: open the original file with this column as text, and save it again", id)
	}
	return nil
}

func findCachedName(cache map[string]string, text string, find func(string) (string, error)) (string, error) {
	if name, isCached := cache[text]; isCached {
		return name, nil
	}
	name, err := find(text)
	if err == nil && len(cache) < maxCachedNames {
		cache[strings.Clone(text)] = strings.Clone(name)
	}
	return name, err
}

// parseNumber accepts a comma where it can have only one meaning, and otherwise the syntax of a policy.
func (p *cellParser) parseNumber(text string, unit policy.Unit, parse func(string) (int64, error)) (int64, error) {
	switch hasComma := strings.Contains(text, ","); {
	case strings.Contains(text, "E+"):
		return 0, fmt.Errorf("%.64q may have been rounded by a spreadsheet: format the column to show every digit", text)
	case unit == policy.USD && (hasComma || p.delimiter != ',') && ambiguousDollars.MatchString(text):
		return 0, fmt.Errorf("%q could have a thousands separator or three decimals: write it like 1000, or with four decimals like 1.1250", text)
	case !hasComma:
	case commaThousands.MatchString(text):
		text = strings.ReplaceAll(text, ",", "")
	case decimalComma.MatchString(text):
		text = strings.Replace(text, ",", ".", 1)
	}
	return parse(text)
}

// buildUpdate converts the canonical cells of one row.
func buildUpdate(columns []column, cells []string) (u account.Update) {
	for i, text := range cells {
		c := &columns[i]
		if text == "" {
			continue
		}
		isCleared := text == clearKeyword && c.kind != idColumn
		if isCleared {
			text = ""
		}
		switch c.kind {
		case idColumn:
			u.ID = text
		case planColumn:
			u.Plan = &text
		case zoneColumn:
			u.Zone = &text
		case anchorColumn:
			u.Anchor = new(account.Anchor(text))
		case seatsColumn:
			u.Seats = new(parseCanonicalNumber(text))
		case maximumColumn:
			if u.Maximums == nil {
				u.Maximums = map[string]*int64{}
			}
			if u.Maximums[c.limit.Name] = nil; !isCleared {
				u.Maximums[c.limit.Name] = new(parseCanonicalNumber(text))
			}
		case unnamedColumn:
		}
	}
	return u
}

// parseCanonicalNumber returns 0 for "".
func parseCanonicalNumber(text string) int64 {
	if text == "" {
		return 0
	}
	number, _ := strconv.ParseInt(text, 10, 64) // parseCell wrote it.
	return number
}
