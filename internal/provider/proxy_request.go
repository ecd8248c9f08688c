package provider

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/tidwall/gjson"
)

// A CheckedBody is a request body that the upstream reads as [Endpoint.ParseCall] does.
type CheckedBody struct {
	Data        []byte
	ContentType string
	IsStream    bool // it asks for a stream
}

// A meteredField is a member that the estimate or the charge depends on.
type meteredField struct {
	spellings []string
	kinds     string // the kinds of JSON value that it may have besides null; empty for any
	typeName  string
}

// meteredFields is keyed by [foldName]. Some servers ignore the letter case of a name, or convert
// "true" to a boolean, so any other spelling or type could mean one thing there and another here.
var meteredFields = func() map[string]meteredField {
	fields := map[string]meteredField{}
	addFields := func(kinds, typeName string, names ...string) {
		for _, name := range names {
			fields[foldName(name)] = meteredField{append(fields[foldName(name)].spellings, name), kinds, typeName}
		}
	}
	addFields(`"`, "a string", "model", "service_tier", "serviceTier")
	addFields("0", "a number", "max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "n", "candidateCount", "candidate_count")
	addFields("tf", "true or false", "stream", "include_usage")
	addFields("{", "an object", "stream_options", "generationConfig", "generation_config")
	addFields("", "", "speed", "background", "input", "prompt", "tools", "web_search_options", "mcp_servers")
	return fields
}()

// These lists have names in the form of [foldName].
var (
	// referenceNames are members that name something stored in the provider account.
	referenceNames = []string{
		"previousresponseid", "comparisonresponseid", "previousmessageid", "conversation", "cachedcontent", "storagerouting",
		"fileid", "fileids", "fileuri", "videoid", "containerid", "skillid", "tunnelid",
		"vectorstoreids", "collectionids", "filesearchstorenames", "vertexragstore", "vertexaisearch",
	}
	// referenceParents are objects whose "id" does so.
	referenceParents = []string{"prompt", "container", "audio", "voice"}
	// opaqueNames are nested members whose contents the caller defines: schemas, and the arguments and
	// results of its functions. A "file_id" there means nothing to the provider.
	opaqueNames = []string{
		"parameters", "parametersjsonschema", "schema", "inputschema", "outputschema", "responseschema", "responsejsonschema", "guidedjson",
		"input", "inputexamples", "args", "arguments", "response", "metadata", "partmetadata", "labels",
	}
)

// foldName removes the differences that a lenient parser ignores: letter case, including that of
// U+017F and U+212A, underscores and hyphens.
func foldName(name string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || r == '-' {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, name)
}

// CheckBody checks the body of a ModelCall or TokenCount that the proxy is to forward. Unless isBackend is
// set, the body must name its model, and nothing stored at the provider. The error is for the caller.
func (e Endpoint) CheckBody(contentType string, body []byte, isBackend bool) (CheckedBody, error) {
	c := bodyChecker{endpoint: e, isBackend: isBackend, hasModel: e.model != "" || e.Class == TokenCount}
	c.body = CheckedBody{Data: body, ContentType: "application/json"}
	var err error
	if form := e.openForm(contentType, body); form != nil {
		err = c.reencodeForm(form)
	} else {
		err = c.checkJSON()
	}
	if err == nil && !c.hasModel {
		err = errNoModel
	}
	return c.body, err
}

var decoders = sync.Pool{New: func() any { return new(jsontext.Decoder) }}

type bodyChecker struct {
	endpoint  Endpoint
	isBackend bool
	body      CheckedBody
	decoder   *jsontext.Decoder
	hasModel  bool // or it needs none
}

func (c *bodyChecker) checkJSON() error {
	// The decoder rejects a repeated name at any depth. It allows the lone surrogate with which
	// JavaScript encodes a truncated string.
	c.decoder = decoders.Get().(*jsontext.Decoder)
	c.decoder.Reset(bytes.NewBuffer(c.body.Data), jsontext.AllowInvalidUTF8(true))
	defer func() {
		c.decoder.Reset(new(bytes.Buffer)) // The pool must not keep the body in memory.
		decoders.Put(c.decoder)
	}()
	if c.decoder.PeekKind() != '{' {
		return errNotObject
	}
	err := c.checkObject("")
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		if errors.Is(err, jsontext.ErrDuplicateName) {
			return newRepeatedKeyError(syntaxErr.JSONPointer.LastToken())
		}
		return fmt.Errorf("the body is not valid JSON at byte %d: %w", syntaxErr.ByteOffset, syntaxErr.Err)
	}
	if err == nil && len(skipSpace(c.body.Data[c.decoder.InputOffset():])) > 0 {
		return errors.New("the body has data after its JSON object")
	}
	return err
}

// checkValue consumes the next value. parent is the folded name of the nearest member that contains it.
func (c *bodyChecker) checkValue(parent string) error {
	switch c.decoder.PeekKind() {
	case '{':
		return c.checkObject(parent)
	case '[':
		_, err := c.decoder.ReadToken()
		for err == nil && c.decoder.PeekKind() != ']' {
			err = c.checkValue(parent)
		}
		if err == nil {
			_, err = c.decoder.ReadToken()
		}
		return err
	default:
		return c.decoder.SkipValue()
	}
}

// checkObject consumes the next value, which is an object.
func (c *bodyChecker) checkObject(parent string) error {
	if _, err := c.decoder.ReadToken(); err != nil {
		return err
	}
	depth := c.decoder.StackDepth()
	isMetered := depth == 1 || depth == 2 && (parent == "generationconfig" || parent == "streamoptions")
	isItem := depth == 3 && parent == "input"
	start := c.decoder.InputOffset() - 1
	foldedNames := map[string]bool{}
	for c.decoder.PeekKind() != '}' {
		rawName, err := c.decoder.ReadValue()
		if err != nil {
			return err
		}
		name := parseJSON(rawName).Str
		folded := foldName(name)
		if isMetered || isItem {
			if foldedNames[folded] {
				return newRepeatedKeyError(name)
			}
			foldedNames[folded] = true
		}
		if isMetered {
			err = c.checkMeteredMember(string(rawName[1:len(rawName)-1]), folded, depth)
		}
		if err == nil {
			err = c.checkMember(parent, name, folded, depth)
		}
		if err != nil {
			return err
		}
	}
	_, err := c.decoder.ReadToken()
	if err == nil && isItem && !c.isBackend && foldedNames["id"] && isItemReference(parseJSON(c.body.Data[start:c.decoder.InputOffset()])) {
		return errors.New(`an item of "input" has an id without its content, which names state stored at the provider: send the whole item, and reasoning with its encrypted_content`)
	}
	return err
}

// checkMeteredMember checks a member whose value is next. spelling is its name, still escaped.
func (c *bodyChecker) checkMeteredMember(spelling, folded string, depth int) error {
	field, isKnown := meteredFields[folded]
	kind := c.decoder.PeekKind()
	switch {
	case !isKnown || kind == jsontext.KindInvalid:
	case !slices.Contains(field.spellings, spelling):
		return newSpellingError(spelling, field)
	case kind == 'n':
	case field.kinds != "" && !strings.ContainsRune(field.kinds, rune(kind)):
		return fmt.Errorf("%q must be %s", spelling, field.typeName)
	case depth > 1:
	case folded == "stream":
		c.body.IsStream = kind == 't'
	case folded == "background" && kind != 'f' && c.endpoint.api != imagesAPI: // An image's is its transparency.
		return errors.New(`"background" is not supported, because its response would be stored at the provider`)
	}
	return nil
}

// checkMember consumes the value of a member.
func (c *bodyChecker) checkMember(parent, name, folded string, depth int) error {
	kind := c.decoder.PeekKind()
	isReference := slices.Contains(referenceNames, folded) || folded == "id" && slices.Contains(referenceParents, parent) ||
		folded == "container" && kind == '"'
	switch {
	case kind == 'n' || kind == jsontext.KindInvalid:
		return c.decoder.SkipValue()
	case isReference && !c.isBackend:
		return newReferenceError(name)
	case depth == 1 && folded == "model":
		value, err := c.decoder.ReadValue()
		c.hasModel = c.hasModel || len(value) > len(`""`)
		return err
	case depth == 2 && parent == "prompt" && name == "id":
		c.hasModel = true // A saved prompt has its own.
	case slices.Contains(opaqueNames, folded) && (depth > 1 || folded != "input"):
		return c.decoder.SkipValue()
	}
	return c.checkValue(folded)
}

// isItemReference reports whether an input item of the Responses API, which has an id, lacks the
// content that the provider would then load by that id.
func isItemReference(item jsonValue) bool {
	switch item.Get("type").Str {
	case "item_reference":
		return true
	case "":
		return item.Get("role").Str == "" || item.Get("content").Type == gjson.Null
	case "reasoning", "compaction":
		return item.Get("encrypted_content").Str == ""
	case "image_generation_call":
		return item.Get("result").Str == ""
	default:
		return false
	}
}

// reencodeForm checks a multipart body and encodes it again, since parsers differ on malformed
// boundaries and headers.
func (c *bodyChecker) reencodeForm(form *multipart.Reader) error {
	encoded := bytes.NewBuffer(make([]byte, 0, len(c.body.Data)+bytes.MinRead))
	writer := multipart.NewWriter(encoded)
	foldedNames := map[string]bool{}
	for {
		part, err := form.NextPart()
		if err == io.EOF { //nolint:errorlint // NextPart wraps io.EOF only for a truncated body.
			break
		} else if err != nil {
			return fmt.Errorf("the multipart body is invalid: %w", err)
		}
		name := part.FormName()
		folded := foldName(strings.TrimSuffix(name, "[]"))
		field, isMetered := meteredFields[folded]
		switch {
		case name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' || r == '\\' || r == '%' }):
			return fmt.Errorf("the multipart body has the invalid field name %.32q", name)
		case isMetered && !slices.Contains(field.spellings, name):
			return newSpellingError(name, field)
		case isMetered && (foldedNames[folded] || part.FileName() != ""):
			return fmt.Errorf("the field %q must occur once, and not as a file", name)
		case !c.isBackend && containsAny(folded, referenceNames):
			return newReferenceError(name)
		}
		foldedNames[folded] = true
		value, err := copyPart(writer, part, encoded)
		if err != nil {
			return fmt.Errorf("the multipart body is invalid: %w", err)
		}
		c.hasModel = c.hasModel || name == "model" && len(value) > 0
		c.body.IsStream = c.body.IsStream || name == "stream" && strings.EqualFold(string(value), "true")
	}
	err := writer.Close()
	c.body.Data, c.body.ContentType = encoded.Bytes(), writer.FormDataContentType()
	return err
}

// copyPart appends part to writer, whose destination is encoded, and returns the part's value.
func copyPart(writer *multipart.Writer, part *multipart.Part, encoded *bytes.Buffer) ([]byte, error) {
	header := map[string][]string{"Content-Disposition": {`form-data; name="` + part.FormName() + `"`}}
	if fileName := part.FileName(); fileName != "" {
		// Servers use only the extension. Delimiters are removed, so that the file name cannot end its parameter.
		fileName = strings.Map(func(r rune) rune {
			if r < ' ' || strings.ContainsRune(`"\;=`, r) {
				return '_'
			}
			return r
		}, fileName)
		header["Content-Disposition"] = []string{multipart.FileContentDisposition(part.FormName(), fileName)}
		header["Content-Type"] = part.Header["Content-Type"]
	}
	destination, err := writer.CreatePart(header)
	if err != nil {
		return nil, err
	}
	start := encoded.Len()
	_, err = io.Copy(destination, part)
	return encoded.Bytes()[start:], err
}

func newRepeatedKeyError(name string) error {
	return fmt.Errorf("the body repeats the key %.64q", name)
}

func newSpellingError(name string, field meteredField) error {
	return fmt.Errorf("the key %.64q must be spelled %s", name, strings.Join(field.spellings, " or "))
}

func newReferenceError(name string) error {
	return fmt.Errorf("%.64q names state stored at the provider, which an access token cannot use: send the content in the request", name)
}
