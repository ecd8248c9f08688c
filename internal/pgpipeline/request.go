package pgpipeline

import (
	"encoding/binary"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/ration/ration/internal/dbtime"
)

// This file encodes statements and their parameters, and decodes rows. It uses Postgres's
// binary format directly, because the reflection in pgx costs a tenth of the service's rate.

const (
	// postgresEpoch is 2000-01-01, from which binary timestamps count.
	postgresEpoch dbtime.Time = 946_684_800_000_000
	// nullLength is -1, the length that marks a null element or field.
	nullLength      = 0xffffffff
	arrayHeaderSize = 20
)

// Request is the statements of one round trip. They are one transaction, unless they begin
// or end one explicitly. After [Request.Reset], a Request reuses its memory.
type Request struct {
	statements []statement
	params     []Param  // of all the statements
	arrays     []*Array // those from arrayCount on are free
	arrayCount int
	records    []byte
	messages   []byte
	err        error // a message was too large
}

// statement has either function or sql.
type statement struct {
	function, sql string
	params        []Param
}

// Reset removes the statements, and invalidates the arrays and records of r.
func (r *Request) Reset() {
	*r = Request{statements: r.statements[:0], params: r.params[:0], arrays: r.arrays, records: r.records[:0], messages: r.messages[:0]}
}

// AddCall adds SELECT * FROM function(params). Except behind a pooler, it is prepared once for each connection.
func (r *Request) AddCall(function string, params ...Param) { r.addStatement(function, "", params) }

// AddSQL adds a statement that is parsed each time.
func (r *Request) AddSQL(sql string, params ...Param) { r.addStatement("", sql, params) }

func (r *Request) addStatement(function, sql string, params []Param) {
	r.params = append(r.params, params...)
	r.statements = append(r.statements, statement{function, sql, r.params[len(r.params)-len(params):]})
}

var binaryFormat = []int16{pgproto3.BinaryFormat}

// encode sets r.messages. The first messages prepare the calls that s does not have yet,
// and encode returns their count.
func (r *Request) encode(s *session, qualifyFunction func(string) string) (prepareCount int) {
	for _, st := range r.statements {
		if st.function != "" && s.isDirect() && !s.prepared[st.function] {
			s.prepared[st.function] = true
			r.appendMessages(st.buildParse(st.function, qualifyFunction))
			prepareCount++
		}
	}
	for _, st := range r.statements {
		bind := &pgproto3.Bind{ParameterFormatCodes: binaryFormat, ResultFormatCodes: binaryFormat, Parameters: make([][]byte, len(st.params))}
		for i, p := range st.params {
			bind.Parameters[i] = p.value
		}
		if st.function != "" && s.isDirect() {
			bind.PreparedStatement = st.function
		} else {
			r.appendMessages(st.buildParse("", qualifyFunction))
		}
		r.appendMessages(bind, &pgproto3.Execute{})
	}
	r.appendMessages(&pgproto3.Sync{})
	return prepareCount
}

func (r *Request) appendMessages(messages ...pgproto3.FrontendMessage) {
	for _, m := range messages {
		if r.err == nil {
			r.messages, r.err = m.Encode(r.messages)
		}
	}
}

func (st *statement) buildParse(name string, qualifyFunction func(string) string) *pgproto3.Parse {
	parse := &pgproto3.Parse{Name: name, Query: st.sql}
	placeholders := make([]string, len(st.params))
	for i, p := range st.params {
		parse.ParameterOIDs, placeholders[i] = append(parse.ParameterOIDs, p.oid), "$"+strconv.Itoa(i+1)
	}
	if st.function != "" {
		parse.Query = "SELECT * FROM " + qualifyFunction(st.function) + "(" + strings.Join(placeholders, ",") + ")"
	}
	return parse
}

// Param is a parameter of a statement, or a field of a record.
type Param struct {
	oid   uint32 // zero if Postgres infers the type
	value []byte // nil for null
}

// EncodeInt32 returns an integer.
func EncodeInt32(v int32) Param {
	return Param{pgtype.Int4OID, binary.BigEndian.AppendUint32(nil, uint32(v))}
}

// EncodeInt64 returns a bigint.
func EncodeInt64(v int64) Param {
	return Param{pgtype.Int8OID, binary.BigEndian.AppendUint64(nil, uint64(v))}
}

// EncodeTime returns a timestamptz.
func EncodeTime(t dbtime.Time) Param {
	return Param{pgtype.TimestamptzOID, EncodeInt64(int64(t - postgresEpoch)).value}
}

// EncodeText returns a text, which is never null.
func EncodeText(s string) Param { return Param{pgtype.TextOID, append([]byte{}, s...)} }

// EncodeBytes returns a bytea, which is null if b is nil.
func EncodeBytes(b []byte) Param { return Param{pgtype.ByteaOID, b} }

// EncodeUUID returns a uuid.
func EncodeUUID(id [16]byte) Param { return Param{pgtype.UUIDOID, id[:]} }

// EncodeNull returns a null of type t.
func EncodeNull(t Type) Param { return Param{oid: t.oid} }

// EncodeRecord returns a value of a composite type that has exactly these fields, in this
// order. Postgres infers that type from the function's signature, and checks the type of each field.
func (r *Request) EncodeRecord(fields ...Param) Param {
	start := len(r.records)
	b := binary.BigEndian.AppendUint32(r.records, uint32(len(fields)))
	for _, field := range fields {
		length := uint32(len(field.value))
		if field.value == nil {
			length = nullLength
		}
		b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, field.oid), length)
		b = append(b, field.value...)
	}
	r.records = b
	return Param{value: b[start:]}
}

// EncodeColumns is [Request.EncodeRecord] for a type whose fields are all arrays.
func (r *Request) EncodeColumns(columns ...*Array) Param {
	fields := make([]Param, 0, 32) // A constant capacity keeps it on the stack.
	for _, column := range columns {
		fields = append(fields, column.Encode())
	}
	return r.EncodeRecord(fields...)
}

// Type is a built-in type of Postgres.
type Type struct{ oid, arrayOID uint32 }

// The types that an [Array] can hold.
var (
	Bool  = Type{pgtype.BoolOID, pgtype.BoolArrayOID}
	Bytea = Type{pgtype.ByteaOID, pgtype.ByteaArrayOID}
	Int32 = Type{pgtype.Int4OID, pgtype.Int4ArrayOID}
	Int64 = Type{pgtype.Int8OID, pgtype.Int8ArrayOID}
	JSON  = Type{pgtype.JSONOID, pgtype.JSONArrayOID}
	Text  = Type{pgtype.TextOID, pgtype.TextArrayOID}
	Time  = Type{pgtype.TimestamptzOID, pgtype.TimestamptzArrayOID}
	UUID  = Type{pgtype.UUIDOID, pgtype.UUIDArrayOID}
)

// Array builds a one-dimensional array. Trailing nulls are not sent, and an array without
// any other element is sent as null. The OrNull methods append a zero value as null.
type Array struct {
	elementType      Type
	data             []byte
	length           uint32
	pendingNullCount uint32 // written only if a value follows
}

// NewArray returns an empty array, which is valid until [Request.Reset].
func (r *Request) NewArray(elementType Type) *Array {
	if r.arrayCount == len(r.arrays) {
		r.arrays = append(r.arrays, new(Array))
	}
	a := r.arrays[r.arrayCount]
	r.arrayCount++
	*a = Array{elementType: elementType, data: append(a.data[:0], make([]byte, arrayHeaderSize)...)}
	return a
}

// Encode returns the array. Append nothing afterwards.
func (a *Array) Encode() Param {
	if a.length == 0 {
		return Param{oid: a.elementType.arrayOID}
	}
	// The header has the dimension count, the has-nulls flag, the element type, the length and the lower bound.
	for i, field := range [...]uint32{1, 1, a.elementType.oid, a.length, 1} {
		binary.BigEndian.PutUint32(a.data[4*i:], field)
	}
	return Param{a.elementType.arrayOID, a.data}
}

// startElement appends the length of a value of size bytes, or a null unless isPresent. It returns isPresent.
func (a *Array) startElement(isPresent bool, size int) bool {
	if !isPresent {
		a.pendingNullCount++
		return false
	}
	for a.length += a.pendingNullCount + 1; a.pendingNullCount > 0; a.pendingNullCount-- {
		a.data = binary.BigEndian.AppendUint32(a.data, nullLength)
	}
	a.data = binary.BigEndian.AppendUint32(a.data, uint32(size))
	return true
}

// AppendInt32 appends an integer.
func (a *Array) AppendInt32(v int32) {
	a.startElement(true, 4)
	a.data = binary.BigEndian.AppendUint32(a.data, uint32(v))
}

// AppendInt64If appends a bigint, or a null unless isPresent.
func (a *Array) AppendInt64If(isPresent bool, v int64) {
	if a.startElement(isPresent, 8) {
		a.data = binary.BigEndian.AppendUint64(a.data, uint64(v))
	}
}

// AppendInt64 appends a bigint.
func (a *Array) AppendInt64(v int64) { a.AppendInt64If(true, v) }

// AppendInt64OrNull appends a bigint.
func (a *Array) AppendInt64OrNull(v int64) { a.AppendInt64If(v != 0, v) }

// AppendTime appends a timestamptz. Zero is the Unix epoch.
func (a *Array) AppendTime(t dbtime.Time) { a.AppendInt64(int64(t - postgresEpoch)) }

// AppendTimeOrNull appends a timestamptz.
func (a *Array) AppendTimeOrNull(t dbtime.Time) { a.AppendInt64If(t != 0, int64(t-postgresEpoch)) }

// AppendText appends a text.
func (a *Array) AppendText(s string) {
	a.startElement(true, len(s))
	a.data = append(a.data, s...)
}

// AppendTextOrNull appends a text.
func (a *Array) AppendTextOrNull(s string) {
	if a.startElement(s != "", len(s)) {
		a.data = append(a.data, s...)
	}
}

// AppendBytesOrNull appends a bytea, a text or a json.
func (a *Array) AppendBytesOrNull(b []byte) {
	if a.startElement(len(b) > 0, len(b)) {
		a.data = append(a.data, b...)
	}
}

// AppendUUIDOrNull appends a uuid.
func (a *Array) AppendUUIDOrNull(id [16]byte) {
	if a.startElement(id != [16]byte{}, len(id)) {
		a.data = append(a.data, id[:]...)
	}
}

// AppendBool appends a boolean.
func (a *Array) AppendBool(v bool) {
	a.startElement(true, 1)
	if a.data = append(a.data, 0); v {
		a.data[len(a.data)-1] = 1
	}
}

// AppendTrueOrNull appends a boolean.
func (a *Array) AppendTrueOrNull(v bool) {
	if a.startElement(v, 1) {
		a.data = append(a.data, 1)
	}
}

// Row is the columns of a result that have not been read yet. Each Read method consumes
// one, and returns the zero value for a null.
type Row [][]byte

// IsNull reports whether the next column is null, without consuming it.
func (r *Row) IsNull() bool { return (*r)[0] == nil }

// ReadBytes reads a column of any type, without copying it.
func (r *Row) ReadBytes() []byte {
	value := (*r)[0]
	*r = (*r)[1:]
	return value
}

// ReadText reads a text.
func (r *Row) ReadText() string { return string(r.ReadBytes()) }

// ReadBool reads a boolean.
func (r *Row) ReadBool() bool {
	b := r.ReadBytes()
	return b != nil && b[0] != 0
}

// ReadInt32 reads an integer, which must not be null.
func (r *Row) ReadInt32() int32 { return int32(binary.BigEndian.Uint32(r.ReadBytes())) }

// ReadInt64 reads a bigint.
func (r *Row) ReadInt64() int64 {
	if b := r.ReadBytes(); b != nil {
		return int64(binary.BigEndian.Uint64(b))
	}
	return 0
}

// ReadTime reads a timestamptz.
func (r *Row) ReadTime() dbtime.Time {
	if b := r.ReadBytes(); b != nil {
		return dbtime.Time(binary.BigEndian.Uint64(b)) + postgresEpoch
	}
	return 0
}

// ReadUUID reads a uuid.
func (r *Row) ReadUUID() (id [16]byte) {
	copy(id[:], r.ReadBytes())
	return id
}

// ReadArray reads an array that has no null elements, and returns the elements as a Row.
func (r *Row) ReadArray() Row {
	data := r.ReadBytes()
	if len(data) < arrayHeaderSize {
		return nil
	}
	elements := make(Row, binary.BigEndian.Uint32(data[arrayHeaderSize-8:]))
	data = data[arrayHeaderSize:]
	for i := range elements {
		end := 4 + binary.BigEndian.Uint32(data)
		elements[i], data = data[4:end], data[end:]
	}
	return elements
}
